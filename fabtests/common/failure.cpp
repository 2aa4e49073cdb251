// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/common/failure.hpp"

#include <rdma/fi_errno.h>

#include <cerrno>
#include <cstdlib>

namespace fabtests {

void fail(const std::string& what) {
  throw Failure(what);
}

void fail(const std::string& what, long code) {
  const int error = static_cast<int>(std::labs(code));
  throw Failure(what + ": " + fi_strerror(error), error);
}

long check_errno(long result, const char* what) {
  if (result < 0) fail(what, errno);
  return result;
}

}  // namespace fabtests
