// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <rdma/fabric.h>
#include <rdma/providers/fi_prov.h>

#include <string_view>

// The alias's second name, "ofi_rxm". Under it, "verbs;ofi_rxm" is native RDM, and every other core provider
// is passed on to libfabric's own ofi_rxm.
namespace forkverbs::provider {

// The registration, for a process in which `verbs` is already ours. `filter` is the value of FI_PROVIDER.
// Null if that leaves verbs out, if the name is registered already, or if memory has run out.
fi_provider* start_as_rxm(const fi_provider& verbs, std::string_view filter) noexcept;

// Which core providers a prov_name leaves to ofi_rxm.
struct Cores {
  bool verbs = true;
  bool others = true;

  bool operator==(const Cores&) const = default;
};
Cores cores_in(std::string_view prov_name) noexcept;

}  // namespace forkverbs::provider
