// SPDX-License-Identifier: BSD-2-Clause
// Preloaded, this answers as a kernel whose userfaultfd has no write protection on this processor: ppc64le's,
// or aarch64's before Linux 6.10. Older kernels accept the request for that feature and clear its bit.
// With USERFAULTFD_REFUSES set, the request fails, as it does on later ones.
#define _GNU_SOURCE
#include <errno.h>
#include <linux/userfaultfd.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static int refuse(void) {
  errno = EINVAL;
  return -1;
}

static int negotiate(int fd, struct uffdio_api* api) {
  if (getenv("USERFAULTFD_REFUSES") && (api->features & UFFD_FEATURE_PAGEFAULT_FLAG_WP)) return refuse();
  const int status = (int)syscall(SYS_ioctl, fd, UFFDIO_API, api);
  api->features &= ~(__u64)UFFD_FEATURE_PAGEFAULT_FLAG_WP;
  return status;
}

int ioctl(int fd, unsigned long request, ...) {
  va_list rest;
  va_start(rest, request);
  void* argument = va_arg(rest, void*);
  va_end(rest);
  if (request == UFFDIO_API) return negotiate(fd, argument);
  if (request == UFFDIO_REGISTER && (((struct uffdio_register*)argument)->mode & UFFDIO_REGISTER_MODE_WP))
    return refuse();
  return (int)syscall(SYS_ioctl, fd, request, argument);
}
