// SPDX-License-Identifier: BSD-2-Clause
// Preloaded into both sides of fi_pingpong, so that neither disconnects until both have read their last
// completion. Over the stock provider, ofi_rxm can crash otherwise; see docs/compatibility.md.
// Each side closes its TCP control connection just before its endpoint, which makes that a barrier.
#include <errno.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool is_tcp(int descriptor) {
  int protocol = 0;
  socklen_t size = sizeof protocol;
  return getsockopt(descriptor, SOL_SOCKET, SO_PROTOCOL, &protocol, &size) == 0 && protocol == IPPROTO_TCP;
}

static bool is_connected(int descriptor) {
  struct sockaddr peer;
  socklen_t size = sizeof peer;
  return getpeername(descriptor, &peer, &size) == 0;
}

int close(int fd) {
  if (is_tcp(fd) && is_connected(fd) && shutdown(fd, SHUT_WR) == 0) {
    char byte = 0;
    // The socket has a time limit of its own, which a loaded guest can exceed.
    while (recv(fd, &byte, 1, 0) < 0 && (errno == EAGAIN || errno == EINTR)) continue;
  }
  return (int)syscall(SYS_close, fd);
}
