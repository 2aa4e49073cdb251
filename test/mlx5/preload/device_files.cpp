// SPDX-License-Identifier: BSD-2-Clause
// The C library's entry points through which rdma-core reaches the files in /dev/infiniband, and
// through which other programs read about the device in /sys.
#undef _FORTIFY_SOURCE

#include <dirent.h>
#include <fcntl.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <iterator>
#include <string_view>

#include "test/mlx5/preload/preload.hpp"

namespace connectx {
namespace {

enum class Device { none, verbs, cm };

// A descriptor may be closed in many ways, so an entry counts only while its inode is still there.
struct {
  Device device;
  ino_t inode;
} open_files[1 << 16];

int real_fstat(int fd, struct stat* status) {
  return fstatat(fd, "", status, AT_EMPTY_PATH);
}

Device device_at(int fd) {
  if (fd < 0 || fd >= std::ssize(open_files) || open_files[fd].device == Device::none) return Device::none;
  struct stat status {};
  if (real_fstat(fd, &status) != 0) return Device::none;
  return S_ISSOCK(status.st_mode) && status.st_ino == open_files[fd].inode ? open_files[fd].device
                                                                           : Device::none;
}

Device device_at(std::string_view path) {
  if (path == "/dev/infiniband/uverbs0") return Device::verbs;
  return path == "/dev/infiniband/rdma_cm" ? Device::cm : Device::none;
}

// rdma-core insists on a character device, with the number that sysfs gives.
const char* stand_in(const char* path) {
  return device_at(path) == Device::none ? path : "/dev/zero";
}

// rdma-core follows SYSFS_PATH by itself, but UCX and fi_forkverbs_check do not.
class SysfsPath {
 public:
  explicit SysfsPath(const char* path) : path_(path) {
    if (!std::string_view{path}.starts_with("/sys/class/infiniband")) return;
    std::snprintf(moved_, sizeof moved_, "%s%s", model_folder(), path);
    path_ = moved_;
  }

  const char* get() const { return path_; }

 private:
  const char* path_;
  char moved_[256];
};

int open_file(int folder, const char* path, int flags, va_list arguments) {
  const Device device = device_at(path);
  if (device == Device::none) {
    const bool creates = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE;
    return NEXT(openat)(folder, SysfsPath{path}.get(), flags, creates ? va_arg(arguments, mode_t) : 0);
  }
  const int fd = connect_to_model(device == Device::verbs ? verbs_socket : cm_socket, flags);
  if (fd < 0) return fd;
  struct stat status {};
  if (fd >= std::ssize(open_files) || real_fstat(fd, &status) != 0) {
    close(fd);
    return errno = EMFILE, -1;
  }
  open_files[fd] = {device, status.st_ino};
  return fd;
}

// The model never blocks. A peek waits for an event as the real call would, unless the file is O_NONBLOCK.
ssize_t write_command(int fd, const void* data, size_t size) {
  int error = 0;
  while ((error = call_model(fd, data, size)) == EAGAIN) {
    char byte = 0;
    if (recv(fd, &byte, 1, MSG_PEEK) < 0) return -1;
  }
  return error == 0 ? static_cast<ssize_t>(size) : (errno = error, -1);
}

}  // namespace
}  // namespace connectx

using connectx::Device;
using connectx::device_at;

#pragma GCC visibility push(default)
extern "C" {

int open(const char* path, int flags, ...) {
  va_list arguments;
  va_start(arguments, flags);
  const int fd = connectx::open_file(AT_FDCWD, path, flags, arguments);
  va_end(arguments);
  return fd;
}

int openat(int folder, const char* path, int flags, ...) {
  va_list arguments;
  va_start(arguments, flags);
  const int fd = connectx::open_file(folder, path, flags, arguments);
  va_end(arguments);
  return fd;
}

DIR* opendir(const char* path) {
  return NEXT(opendir)(connectx::SysfsPath{path}.get());
}

// C++ streams open their files with this.
FILE* fopen64(const char* path, const char* mode) {
  return NEXT(fopen64)(connectx::SysfsPath{path}.get(), mode);
}

int access(const char* path, int mode) noexcept {
  return NEXT(access)(connectx::stand_in(path), mode);
}

int stat(const char* path, struct stat* status) noexcept {
  return fstatat(AT_FDCWD, connectx::stand_in(path), status, 0);
}

int fstat(int fd, struct stat* status) noexcept {
  if (fd < 0) return errno = EBADF, -1;
  if (connectx::real_fstat(fd, status) != 0) return -1;
  if (device_at(fd) != Device::none) {
    status->st_mode = S_IFCHR | 0666;
    status->st_rdev = makedev(1, 5);
  }
  return 0;
}

// Programs that were built against glibc 2.32 or older, as conda-forge's are, call these.
int __xstat(int, const char* path, struct stat* status) noexcept {
  return stat(path, status);
}

int __fxstat(int, int fd, struct stat* status) noexcept {
  return fstat(fd, status);
}

int ioctl(int fd, unsigned long command, ...) noexcept {
  va_list arguments;
  va_start(arguments, command);
  void* data = va_arg(arguments, void*);
  va_end(arguments);
  if (command != RDMA_VERBS_IOCTL || device_at(fd) != Device::verbs) return NEXT(ioctl)(fd, command, data);
  const int error = connectx::call_model(fd, data, 0);
  return error == 0 ? 0 : (errno = error, -1);
}

ssize_t write(int fd, const void* data, size_t size) {
  switch (device_at(fd)) {
    case Device::cm: return connectx::write_command(fd, data, size);
    // A real kernel refuses this older interface to a forked child, so it would hide what a child's calls do.
    case Device::verbs: return errno = EOPNOTSUPP, -1;
    default: return NEXT(write)(fd, data, size);
  }
}

void* mmap(void* address, size_t length, int protection, int flags, int fd, off_t offset) noexcept {
  if (device_at(fd) != Device::verbs) return NEXT(mmap)(address, length, protection, flags, fd, offset);
  const int registers = connectx::open_registers();
  if (registers < 0) return MAP_FAILED;
  void* uar = NEXT(mmap)(address, length, protection, flags, registers, offset);
  close(registers);
  return uar;
}

}  // extern "C"
#pragma GCC visibility pop
