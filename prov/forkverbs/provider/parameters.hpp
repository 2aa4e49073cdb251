// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <rdma/fabric.h>
#include <rdma/providers/fi_prov.h>

#include <functional>
#include <string>
#include <vector>

#include "base/settings.hpp"

namespace forkverbs::provider {

struct ReadSettings {
  Settings values;
  // One for each bad value, which was replaced by the default.
  std::vector<std::string> warnings;
};

struct Variable {
  // As the user spells it.
  std::string name;
  // Null if it is not set.
  const char* value = nullptr;
};

// Finds one of our settings by its lower-case name, such as "tx_size".
using FindSetting = std::function<Variable(const char* name)>;

// libfabric's spellings of true.
bool means_true(std::string_view text) noexcept;

// libfabric's FI_MR_CACHE_* and FI_OFI_RXM_* settings come straight from the environment.
ReadSettings read_settings(const FindSetting& find);

// Declares the settings, so that fi_info -e lists them, reads them into `settings`, and logs the warnings.
void load_settings(fi_provider& provider);

}  // namespace forkverbs::provider
