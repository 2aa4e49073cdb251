// SPDX-License-Identifier: BSD-2-Clause
// The C library's entry points through which rdma-core reaches the kernel. The program exports these, so the
// shared libraries that it loads come here first.
#undef _FORTIFY_SOURCE

#include <arpa/inet.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <linux/netlink.h>
#include <net/if.h>
#include <netpacket/packet.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>
#include <string_view>

#include "test/mlx5/kernel.hpp"

namespace {

using simulated_kernel::Kind;

enum class Device { none, verbs, cm };

struct OpenFile {
  Device device;
  uint32_t context;
};

constexpr int most_files = 1024;
OpenFile open_files[most_files];

OpenFile file_at(int fd) {
  return fd >= 0 && fd < most_files ? open_files[fd] : OpenFile{};
}

Device device_at(std::string_view path) {
  if (path == "/dev/infiniband/uverbs0") return Device::verbs;
  return path == "/dev/infiniband/rdma_cm" ? Device::cm : Device::none;
}

// rdma-core insists on character devices. The first can be mapped as a UAR is, and the second can be polled.
const char* stand_in(const char* path) {
  switch (device_at(path)) {
    case Device::verbs: return "/dev/zero";
    case Device::cm: return "/dev/random";
    default: return path;
  }
}

int open_file(const char* path, int flags, mode_t mode) {
  const auto fd = static_cast<int>(syscall(SYS_openat, AT_FDCWD, stand_in(path), flags, mode));
  if (fd < 0 || fd >= most_files) return fd;
  OpenFile& file = open_files[fd] = {device_at(path), 0};
  if (file.device != Device::none) simulated_kernel::create(Kind::context, 0, file.context);
  return fd;
}

template <class T>
T result_or_errno(int error, T result) {
  if (error == 0) return result;
  errno = error;
  return -1;
}

// An IPoIB interface. Its hardware address ends in the port's GID, and is longer than sockaddr_ll declares.
struct {
  sockaddr_ll head{
      .sll_family = AF_PACKET, .sll_ifindex = 1, .sll_halen = 20, .sll_addr = {0, 0, 0, 0, 0xfe, 0x80}};
  uint8_t tail[12] = {0, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 1};
} hardware_address;
sockaddr_in ip_address{.sin_family = AF_INET, .sin_addr = {htonl(0xc0000201)}};  // 192.0.2.1
sockaddr_in netmask{.sin_family = AF_INET, .sin_addr = {htonl(0xffffff00)}};
char interface_name[] = "ib0";
constexpr unsigned up = IFF_UP | IFF_RUNNING;
ifaddrs ip_entry{nullptr, interface_name, up, reinterpret_cast<sockaddr*>(&ip_address),
                 reinterpret_cast<sockaddr*>(&netmask)};
ifaddrs link_entry{&ip_entry, interface_name, up, reinterpret_cast<sockaddr*>(&hardware_address)};

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int open(const char* path, int flags, ...) {
  va_list arguments;
  va_start(arguments, flags);
  const mode_t mode = (flags & O_CREAT) != 0 ? va_arg(arguments, mode_t) : 0;
  va_end(arguments);
  return open_file(path, flags, mode);
}

int stat(const char* path, struct stat* status) noexcept {
  return fstatat(AT_FDCWD, stand_in(path), status, 0);
}

int close(int fd) {
  if (fd >= 0 && fd < most_files) open_files[fd] = {};
  return static_cast<int>(syscall(SYS_close, fd));
}

int ioctl(int fd, unsigned long command, ...) noexcept {
  va_list arguments;
  va_start(arguments, command);
  void* request = va_arg(arguments, void*);
  va_end(arguments);
  const OpenFile file = file_at(fd);
  if (file.device != Device::verbs || command != RDMA_VERBS_IOCTL) {
    return static_cast<int>(syscall(SYS_ioctl, fd, command, request));
  }
  return result_or_errno(simulated_kernel::verbs_ioctl(file.context, request), 0);
}

ssize_t write(int fd, const void* data, size_t size) {
  const OpenFile file = file_at(fd);
  if (file.device == Device::none) return syscall(SYS_write, fd, data, size);
  const int error = file.device == Device::cm ? simulated_kernel::cm_write(file.context, data) : EOPNOTSUPP;
  return result_or_errno(error, static_cast<ssize_t>(size));
}

// Without RDMA netlink, devices are found through sysfs, and the kernel seems to lack copy-on-fork.
int socket(int family, int type, int protocol) noexcept {
  if (family == AF_NETLINK && protocol == NETLINK_RDMA) return result_or_errno(EPROTONOSUPPORT, 0);
  return static_cast<int>(syscall(SYS_socket, family, type, protocol));
}

int getifaddrs(ifaddrs** list) noexcept {
  *list = &link_entry;
  return 0;
}

void freeifaddrs(ifaddrs*) noexcept {}

}  // extern "C"
#pragma GCC visibility pop
