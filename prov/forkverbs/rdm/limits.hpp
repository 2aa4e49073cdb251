// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "memory/transfer_pins.hpp"
#include "rdm/wire.hpp"

// What an RDM endpoint takes from its application.
namespace forkverbs::rdm {

inline constexpr size_t max_parts = wire::max_ranges;
static_assert(max_parts == memory::TransferPins::max_parts);
inline constexpr size_t max_inject = 192;
inline constexpr size_t max_posted_receives = size_t{1} << 20;

// Transmits that may wait on one peer, unless tx_attr->size asks for more.
inline constexpr size_t default_transmits = 2048;
inline constexpr size_t max_transmits = wire::max_announced;

}  // namespace forkverbs::rdm
