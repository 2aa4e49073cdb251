// SPDX-License-Identifier: BSD-2-Clause
// The caller's half of a system call on a device file.
#include <fcntl.h>
#include <linux/futex.h>
#include <poll.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "test/mlx5/preload/preload.hpp"

namespace connectx {
namespace {

// Copied at load time, since a program may change its environment.
char folder[sizeof sockaddr_un::sun_path - 16];
uint32_t* futexes = nullptr;

[[gnu::constructor]] void find_model() {
  if (futexes != nullptr || std::getenv(folder_variable) == nullptr) return;
  std::snprintf(folder, sizeof folder, "%s", std::getenv(folder_variable));
  const int fd = open_registers();
  if (fd < 0) return;
  void* page = NEXT(mmap)(nullptr, futex_count * sizeof *futexes, PROT_READ, MAP_SHARED, fd, 0);
  close(fd);
  if (page != MAP_FAILED) futexes = static_cast<uint32_t*>(page);
}

// As in a real system call, no signal handler runs, and so none can fork half way through. Nor can the
// thread be cancelled while the model may still write to its stack.
class Uninterrupted {
 public:
  Uninterrupted() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &signals_);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation_);
  }
  ~Uninterrupted() {
    pthread_setcancelstate(cancellation_, nullptr);
    pthread_sigmask(SIG_SETMASK, &signals_, nullptr);
  }

 private:
  sigset_t signals_;
  int cancellation_;
};

// False if the model has gone.
bool exchange(int fd, const Request& request, Result& result) {
  const std::atomic_ref done{result.done};
  done = 0;
  if (send(fd, &request, sizeof request, MSG_NOSIGNAL) < 0) return false;
  uint32_t* futex = futexes + request.futex;
  while (true) {
    const uint32_t seen = std::atomic_ref{*futex};
    if (done != 0) return true;
    const timespec second{1, 0};
    if (syscall(SYS_futex, futex, FUTEX_WAIT, seen, &second) == 0 || errno != ETIMEDOUT) continue;
    pollfd file{fd, 0};
    if (poll(&file, 1, 0) > 0 && (file.revents & POLLHUP) != 0) return false;
  }
}

int open_pipe() {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return -errno;
  close(ends[1]);
  return ends[0];
}

int open_ring(io_uring_params& parameters) {
  const auto ring = static_cast<int>(syscall(SYS_io_uring_setup, 1, &parameters));
  return ring < 0 ? -errno : ring;
}

// The ring stays with the model, so that the program has no descriptor that it does not know of.
int pin_in_ring(int fd, const Reply& asked) {
  ucred model{};
  socklen_t size = sizeof model;
  getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &model, &size);
  const auto process = static_cast<int>(syscall(SYS_pidfd_open, model.pid, 0));
  if (process < 0) return errno;
  const auto ring = static_cast<int>(syscall(SYS_pidfd_getfd, process, asked.ring, 0));
  const iovec range{reinterpret_cast<void*>(asked.address), asked.length};
  io_uring_rsrc_update2 update{.offset = asked.slot, .data = reinterpret_cast<uintptr_t>(&range), .nr = 1};
  const bool pinned = ring >= 0 && syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS_UPDATE,
                                           &update, sizeof update) == 1;
  const int error = pinned ? 0 : errno;
  if (ring >= 0) close(ring);
  close(process);
  return error;
}

int pin(int fd, const Reply& asked) {
  const int error = asked.ring < 0 ? ENOSYS : pin_in_ring(fd, asked);
  if (error == 0) return 0;
  // This fails at a hole or without the right, as pinning does, but takes any kind of memory.
  const uint64_t offset = asked.address % static_cast<uint64_t>(getpagesize());
  const int advice = asked.writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
  return syscall(SYS_madvise, asked.address - offset, asked.length + offset, advice) == 0 ? error : -EFAULT;
}

}  // namespace

const char* model_folder() {
  return folder;
}

int open_registers() {
  char path[sizeof sockaddr_un::sun_path];
  std::snprintf(path, sizeof path, "%s/%s", folder, registers_file);
  return openat(AT_FDCWD, path, O_RDWR | O_CLOEXEC);
}

int connect_to_model(const char* socket_name, int flags) {
  // Another library's constructor may open the device before this library's has run.
  find_model();
  if (futexes == nullptr) return errno = ENOENT, -1;
  sockaddr_un address{AF_UNIX};
  std::snprintf(address.sun_path, sizeof address.sun_path, "%s/%s", folder, socket_name);
  const Uninterrupted uninterrupted;
  const int fd = socket(AF_UNIX, SOCK_SEQPACKET | ((flags & O_CLOEXEC) != 0 ? SOCK_CLOEXEC : 0), 0);
  if (fd < 0 || connect(fd, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0) return fd;
  close(fd);
  return errno = ENODEV, -1;
}

int call_model(int fd, const void* data, size_t size) {
  const Uninterrupted uninterrupted;
  Result result{};
  rlimit locked{};
  getrlimit(RLIMIT_MEMLOCK, &locked);
  Request request{.result = reinterpret_cast<uintptr_t>(&result),
                  .futex = static_cast<uint32_t>(static_cast<size_t>(syscall(SYS_gettid)) % futex_count),
                  .data = reinterpret_cast<uintptr_t>(data),
                  .size = size,
                  .locked_limit = locked.rlim_cur};
  std::memcpy(&request.image, reinterpret_cast<const void*>(getauxval(AT_RANDOM)), sizeof request.image);
  while (true) {
    if (!exchange(fd, request, result)) result.reply = {.error = EIO};
    const Reply& reply = result.reply;
    const bool is_unwanted =
        request.answered == Step::open_ring || (request.answered == Step::open_pipe && reply.error != 0);
    if (is_unwanted && request.answer >= 0) close(request.answer);
    switch (request.answered = reply.step) {
      case Step::open_pipe: request.answer = open_pipe(); break;
      case Step::open_ring: request.answer = open_ring(request.ring); break;
      case Step::pin: request.answer = pin(fd, reply); break;
      case Step::none:
        if (char byte = 0; reply.take_byte) recv(fd, &byte, 1, MSG_DONTWAIT);
        return reply.error;
    }
  }
}

}  // namespace connectx
