// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "core/info.hpp"
#include "provider/selection.hpp"

namespace forkverbs::provider {

// How this build presents itself.
struct Role {
  bool has_native_rdm = true;
  // FI_PROVIDER asks for us, so a refusal is worth a warning.
  bool is_wanted = false;
  // FI_PROVIDER asks for no other.
  bool is_only_choice = false;
};

// Answers fi_getinfo, and logs why if the answer is -FI_ENODATA. May throw std::bad_alloc.
Result<core::Info> get_info(const char* node, const char* service, const Hints& hints, const Role& role);

// May throw std::bad_alloc.
core::Info make_info_list(const std::vector<Entry>& entries, const Hints& hints);

}  // namespace forkverbs::provider
