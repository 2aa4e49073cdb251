// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <rdma/fabric.h>
#include <rdma/providers/fi_prov.h>

#include <string_view>

namespace forkverbs::provider {

enum class Name { forkverbs, verbs };

// The whole of fi_prov_ini. It opens no device and starts no thread, since libfabric runs it under its
// own lock, and in programs that will never use us. Null if memory has run out.
fi_provider* start(Name name) noexcept;

// Whether a value of FI_PROVIDER asks for `name`, and whether it asks for a utility provider on top of it.
bool asks_for(std::string_view filter, std::string_view name) noexcept;
bool asks_for_layering(std::string_view filter, std::string_view name) noexcept;
// Whether it hides the core provider `name`.
bool leaves_out(std::string_view filter, std::string_view name) noexcept;

}  // namespace forkverbs::provider
