// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "provider/parameters.hpp"

// The FI_OFI_RXM_* settings. They are read as ofi_rxm reads them, mistakes included, since a stock peer with
// the same environment must arrive at the same values. Both functions may throw std::bad_alloc.
namespace forkverbs::provider {

// Those that shape the protocol. They hold under either of our names.
void read_rxm_limits(ReadSettings& read);

// Those that stand in for hints. They hold for "verbs;ofi_rxm" alone.
struct RxmHints {
  // Zero where the variable is not set.
  size_t tx_size = 0;
  size_t rx_size = 0;
  bool forces_auto_progress = false;
};
RxmHints read_rxm_hints(std::vector<std::string>& warnings);

}  // namespace forkverbs::provider
