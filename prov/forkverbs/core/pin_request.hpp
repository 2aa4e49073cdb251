// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <boost/intrusive/list.hpp>

#include "memory/transfer_pins.hpp"

namespace forkverbs::core {

// Buffers that progress found it has to register. It cannot let go of the domain's lock where it stands, so
// the same thread registers them as it leaves the call. Destroying a request withdraws it.
struct PinRequest
    : boost::intrusive::list_base_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>> {
  memory::TransferPins pins;
  IovList buffers;
  // Runs under the domain's lock.
  void (*finish)(PinRequest& request, const Status& status) noexcept;
  // Tells it from a later request at the same address. Zero until a thread takes it on.
  uint64_t ticket;
};

}  // namespace forkverbs::core
