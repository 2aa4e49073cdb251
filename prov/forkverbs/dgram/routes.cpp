// SPDX-License-Identifier: BSD-2-Clause
#include "dgram/routes.hpp"

#include <algorithm>

#include "base/settings.hpp"
#include "dgram/address.hpp"

namespace forkverbs::dgram {
namespace {

constexpr uint8_t hop_limit = 64;

}  // namespace

void Routes::bind(core::Av& av) noexcept {
  av_ = core::Use{av};
  av.add_listener(*this);
}

void Routes::reset(uint8_t port, uint8_t type_of_service) noexcept {
  port_ = port;
  type_of_service_ = type_of_service;
  routes_.clear();
  handles_.clear();
}

void Routes::address_removed(fi_addr_t index, const core::RawAddress& /*address*/) noexcept {
  if (index < routes_.size()) routes_[index] = {};
}

Result<const Routes::Route*> Routes::make(fi_addr_t peer) noexcept {
  if (port_ == 0) return fail(FI_EOPBADSTATE);
  const core::RawAddress* raw = av_->at(peer);
  if (raw == nullptr) {
    FV_WARN(FI_LOG_EP_DATA, "the destination is not in the address vector: insert it first");
    return fail(FI_EINVAL);
  }
  return catching([&]() -> Result<const Route*> {
    const UdAddress address = address_at(raw->data());
    routes_.resize(std::max<size_t>(routes_.size(), peer + 1));
    FV_TRY_ASSIGN(routes_[peer].handle, handle_for(address));
    routes_[peer].qp_number = address.qp_number;
    return &routes_[peer];
  });
}

Result<ibv_ah*> Routes::handle_for(const UdAddress& peer) {
  verbs::AddressHandle& handle = handles_[{peer.gid, peer.lid, peer.service_level}];
  if (handle) return handle.get();
  ibv_ah_attr attributes{.dlid = peer.lid, .sl = peer.service_level, .port_num = port_};
  if (peer.gid != Gid{}) {
    attributes.is_global = 1;
    attributes.grh.sgid_index = static_cast<uint8_t>(settings.gid_index);
    attributes.grh.hop_limit = hop_limit;
    attributes.grh.traffic_class = type_of_service_;
    std::ranges::copy(peer.gid, attributes.grh.dgid.raw);
  }
  ibv_pd* pd = av_->domain().pd().get();
  FV_TRY_ASSIGN(handle, verbs::AddressHandle::make("find a route to the peer's GID (see the GID_IDX setting)",
                                                   [&] { return ibv_create_ah(pd, &attributes); }));
  return handle.get();
}

}  // namespace forkverbs::dgram
