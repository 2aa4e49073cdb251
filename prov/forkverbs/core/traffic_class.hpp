// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <rdma/fabric.h>

#include <optional>

namespace forkverbs::core {

// Whether it is FI_TC_UNSPEC, one of libfabric's named classes, or a DSCP.
bool is_traffic_class(uint32_t tclass) noexcept;

// The IP header's type of service for the class in tx_attr, or else in domain_attr. Nothing if the system's
// default is to stay.
std::optional<uint8_t> type_of_service(const fi_info& info) noexcept;

}  // namespace forkverbs::core
