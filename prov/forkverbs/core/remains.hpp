// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <memory>

#include "base/cache_line.hpp"

namespace forkverbs::core {

struct FreeStorage {
  void operator()(void* storage) const noexcept { ::operator delete (storage, std::align_val_t{cache_line}); }
};

// The storage of a Guarded object that has been destroyed.
using Remains = std::unique_ptr<void, FreeStorage>;

}  // namespace forkverbs::core
