// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "core/address_codec.hpp"
#include "core/fabric.hpp"

// FI_EP_DGRAM over UD, with the stock verbs provider's addresses and queue key. See core::Transports.
namespace forkverbs::dgram {

Result<fid_ep*> open_endpoint(core::Domain& domain, const fi_info& info, void* context);

extern const core::AddressCodec addresses;

}  // namespace forkverbs::dgram
