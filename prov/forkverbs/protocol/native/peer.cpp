// SPDX-License-Identifier: BSD-2-Clause
#include "protocol/native/peer.hpp"

#include "protocol/native/unexpected.hpp"

namespace forkverbs::protocol::native {

PeerTable::PeerTable() = default;
PeerTable::~PeerTable() = default;

void PeerTable::erase(Peer& peer) noexcept {
  by_address_.erase(peer.address.identity());
}

Result<Peer*> PeerTable::at(fi_addr_t index) noexcept {
  if (Peer* peer = known(index)) return peer;
  const core::RawAddress* raw = av_->at(index);
  if (raw == nullptr) {
    FV_WARN(FI_LOG_EP_DATA, "the address vector has no entry %lu: pass what fi_av_insert returned", index);
    return fail(FI_EINVAL);
  }
  return catching([&]() -> Result<Peer*> {
    if (index >= by_index_.size()) by_index_.resize(index + 1);
    index_count_ = by_index_.size();
    const SocketAddress address = core::to_socket_address(*raw);
    FV_TRY_ASSIGN(by_index_[index], with_address(address));
    by_index_[index]->address = address;
    return by_index_[index].get();
  });
}

Result<PeerRef> PeerTable::with_address(const SocketAddress& address) noexcept {
  return catching([&]() -> Result<PeerRef> {
    const auto [found, is_new] = by_address_.try_emplace(address.identity());
    Peer& peer = found->second;
    if (is_new) {
      peer.table = this;
      peer.address = address;
      peer.index = av_->index_of(core::to_raw(address));
    }
    return PeerRef{&peer};
  });
}

PeerRef PeerTable::set_index(const SocketAddress& address, fi_addr_t index) noexcept {
  const auto found = by_address_.find(address.identity());
  if (found == by_address_.end()) return nullptr;
  PeerRef peer{&found->second};
  if (peer->index < by_index_.size()) by_index_[peer->index].reset();
  peer->index = index;
  peer->was_removed = index == FI_ADDR_NOTAVAIL;
  return peer;
}

}  // namespace forkverbs::protocol::native
