// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "base/ud_address.hpp"
#include "core/av.hpp"

namespace forkverbs::dgram {

// How one endpoint reaches each entry of its address vector. A route is made at its first use, so a child
// pays only for the peers that it talks to.
class Routes final : public core::Av::Listener {
 public:
  struct Route {
    ibv_ah* handle = nullptr;
    uint32_t qp_number = 0;
  };

  bool has_av() const noexcept { return static_cast<bool>(av_); }
  void bind(core::Av& av) noexcept;

  // Forgets every route. No send may be in flight.
  void reset(uint8_t port, uint8_t type_of_service) noexcept;

  // Null if it has not been made.
  const Route* find(fi_addr_t peer) const noexcept {
    return peer < routes_.size() && routes_[peer].handle != nullptr ? &routes_[peer] : nullptr;
  }
  [[gnu::cold]] Result<const Route*> make(fi_addr_t peer) noexcept;

  void address_added(fi_addr_t /*index*/, const core::RawAddress& /*address*/) noexcept override {}
  void address_removed(fi_addr_t index, const core::RawAddress& address) noexcept override;

 private:
  Result<ibv_ah*> handle_for(const UdAddress& peer);

  core::Use<core::Av> av_;
  uint8_t port_ = 0;
  uint8_t type_of_service_ = 0;
  std::vector<Route> routes_;
  // One for each remote port. It outlasts its routes, since a send that uses it may still be in flight.
  std::map<std::tuple<Gid, uint16_t, uint8_t>, verbs::AddressHandle> handles_;
};

}  // namespace forkverbs::dgram
