// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <memory>

namespace forkverbs::core {

struct FreeStorage {
  void operator()(void* storage) const noexcept { ::operator delete(storage); }
};

// The storage of an object that has been destroyed.
using Remains = std::unique_ptr<void, FreeStorage>;

}  // namespace forkverbs::core
