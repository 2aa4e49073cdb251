// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "base/intrusive.hpp"
#include "memory/transfer_pins.hpp"

namespace forkverbs::core {

// Buffers that progress found it has to register. It cannot let go of its lock where it stands, so
// the same thread registers them as it leaves the call. Destroying a request withdraws it.
struct PinRequest : Hook<> {
  memory::TransferPins pins;
  IovList buffers;
  // Runs under the guard.
  void (*finish)(PinRequest& request, const Status& status) noexcept;
  // The thread that has taken it on, or zero.
  uintptr_t ticket;
};

}  // namespace forkverbs::core
