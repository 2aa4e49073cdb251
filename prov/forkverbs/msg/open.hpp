// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "core/fabric.hpp"

// FI_EP_MSG over RC, speaking the stock verbs provider's protocol. See core::Transports.
namespace forkverbs::msg {

Result<fid_ep*> open_endpoint(core::Domain& domain, const fi_info& info, void* context);
Result<fid_pep*> open_passive_endpoint(core::Fabric& fabric, const fi_info& info, void* context);
Result<fid_ep*> open_shared_receive(core::Domain& domain, const fi_rx_attr& attributes, void* context);
int query_atomic(core::Domain& domain, fi_datatype datatype, fi_op op, fi_atomic_attr& attributes,
                 uint64_t flags);

}  // namespace forkverbs::msg
