// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <cstddef>

namespace forkverbs {

// Aligning to this keeps two threads' objects off each other's cache lines. POWER has lines of this size, and
// x86 fetches its own in pairs.
inline constexpr size_t cache_line = 128;

}  // namespace forkverbs
