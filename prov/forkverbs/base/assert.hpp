// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <cassert>

// States an invariant. Only a build with --enable-debug checks it, since a release never aborts.
#ifdef FORKVERBS_DEBUG
#define FV_ASSERT(condition) assert(condition)
#else
#define FV_ASSERT(condition) static_cast<void>(sizeof(!(condition)))
#endif
