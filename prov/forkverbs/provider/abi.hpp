// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <cstdint>

// Values of libfabric's ABI that the headers of some supported version lack, deprecate or keep private.
namespace forkverbs::provider::abi {

// Deprecated in 2.0.
inline constexpr int mr_basic = 1 << 0;
inline constexpr int mr_scalable = 1 << 1;
inline constexpr uint64_t mode_local_mr = uint64_t{1} << 55;
inline constexpr uint64_t order_strict = 0x1ff;
inline constexpr uint64_t order_data = uint64_t{1} << 16;

// New since 1.17.
inline constexpr uint32_t sockaddr_ip = 17;
inline constexpr int progress_control_unified = 3;
inline constexpr uint64_t flag_rescan = uint64_t{1} << 35;

// The fi_getinfo flag with which a utility provider asks for a core to layer on.
inline constexpr uint64_t flag_from_utility = uint64_t{1} << 59;

// What libfabric keeps in fi_provider::context.
struct ProviderContext {
  int type;
  bool disable_logging;
  bool disable_layering;
};

}  // namespace forkverbs::provider::abi
