// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "provider/inventory.hpp"

namespace forkverbs::provider {

// The description of a port for fi_info::nic, which fi_close releases. Its driver is "forkverbs VERSION",
// by which a user can tell our answer from the stock provider's, even through ofi_rxm.
fid_nic* make_nic(const Port& port);

}  // namespace forkverbs::provider
