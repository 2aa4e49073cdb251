// SPDX-License-Identifier: BSD-2-Clause
#include "core/traffic_class.hpp"

#include <atomic>

#include "base/log.hpp"
#include "base/settings.hpp"

namespace forkverbs::core {
namespace {

constexpr uint32_t largest_dscp = 63;

struct NamedClass {
  const char* name;
  size_t Settings::*dscp;
};

// In libfabric's order, from FI_TC_LABEL on.
constexpr std::array named_classes{NamedClass{"BEST_EFFORT", &Settings::dscp_best_effort},
                                   NamedClass{"LOW_LATENCY", &Settings::dscp_low_latency},
                                   NamedClass{"DEDICATED_ACCESS", &Settings::dscp_dedicated_access},
                                   NamedClass{"BULK_DATA", &Settings::dscp_bulk_data},
                                   NamedClass{"SCAVENGER", &Settings::dscp_scavenger},
                                   NamedClass{"NETWORK_CTRL", &Settings::dscp_network_ctrl}};

// Only the site knows which codes its switches keep lossless, so no class has one by default.
size_t dscp_of(uint32_t tclass) noexcept {
  if (tclass < FI_TC_LABEL) return fi_tc_dscp_get(tclass);
  const NamedClass& named = named_classes[tclass - FI_TC_LABEL];
  static constinit std::array<std::atomic<bool>, named_classes.size()> has_warned{};
  if (settings.*named.dscp > largest_dscp && tclass != FI_TC_BEST_EFFORT &&
      !has_warned[tclass - FI_TC_LABEL].exchange(true)) {
    FV_WARN(FI_LOG_EP_CTRL, "FI_TC_%s travels in the default class: give it a code with FI_FORKVERBS_DSCP_%s",
            named.name, named.name);
  }
  return settings.*named.dscp;
}

}  // namespace

bool is_traffic_class(uint32_t tclass) noexcept {
  return tclass == FI_TC_UNSPEC || tclass - FI_TC_DSCP <= largest_dscp ||
         tclass - FI_TC_LABEL < named_classes.size();
}

std::optional<uint8_t> type_of_service(const fi_info& info) noexcept {
  uint32_t tclass = info.tx_attr != nullptr ? info.tx_attr->tclass : uint32_t{FI_TC_UNSPEC};
  if (tclass == FI_TC_UNSPEC && info.domain_attr != nullptr) tclass = info.domain_attr->tclass;
  if (tclass == FI_TC_UNSPEC || !is_traffic_class(tclass)) return std::nullopt;
  const size_t dscp = dscp_of(tclass);
  // The two bits below the code are for congestion notification.
  return dscp <= largest_dscp ? std::optional{static_cast<uint8_t>(dscp << 2U)} : std::nullopt;
}

}  // namespace forkverbs::core
