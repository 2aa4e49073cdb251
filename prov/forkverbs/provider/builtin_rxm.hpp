// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <rdma/fabric.h>
#include <rdma/providers/fi_prov.h>

namespace forkverbs::provider {

inline constexpr const char* rxm_name = "ofi_rxm";

// The ofi_rxm that is built into libfabric, or null if there is none. libfabric initialises it after the
// plugins, so call its functions only once fi_prov_ini has returned.
const fi_provider* find_builtin_rxm() noexcept;

}  // namespace forkverbs::provider
