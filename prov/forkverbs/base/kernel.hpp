// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <sys/utsname.h>

#include <cstring>

namespace forkverbs {

// For behaviour that no call reveals. A backport is missed, so the older behaviour must be the safe guess.
inline bool kernel_is_at_least(const char* release) noexcept {
  utsname kernel{};
  return uname(&kernel) == 0 && strverscmp(kernel.release, release) >= 0;
}

}  // namespace forkverbs
