// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <boost/smart_ptr/intrusive_ptr.hpp>
#include <unordered_map>
#include <vector>

#include "core/av.hpp"
#include "rdm/match_index.hpp"

namespace forkverbs::rdm {

struct Link;
struct Operation;
class PeerTable;

// Tags the hook by which an operation waits its turn to be sent.
struct InQueue;

// Another endpoint, known by the address that it listens on. It lasts while anything refers to it.
// Its hook is for the list of those that wait to be connected to again.
struct Peer : Hook<> {
  // The link that carries our requests, established or not.
  Link* link = nullptr;
  // Requests that have not wholly gone yet, in the application's order.
  List<Operation, InQueue> requests;
  fi_addr_t index = FI_ADDR_NOTAVAIL;
  // Accepted and not yet ended, apart from those that have no operation.
  size_t transmits = 0;
  size_t references = 0;
  PeerTable* table = nullptr;
  SocketAddress address;

  // Ticks since connecting first failed, or zero.
  unsigned failing_for = 0;
  // A caller was told to try again while we connected. If that fails, its next try gets the error.
  bool has_turned_away = false;
  int error_for_retry = 0;
  int64_t error_time = 0;
};

using PeerRef = boost::intrusive_ptr<Peer>;

class PeerTable {
 public:
  PeerTable() = default;
  PeerTable(const PeerTable&) = delete;
  PeerTable& operator=(const PeerTable&) = delete;

  void use_av(const core::Av& av) noexcept { av_ = &av; }

  // Null until at() has been called for this index.
  Peer* known(fi_addr_t index) const noexcept {
    return index < by_index_.size() ? by_index_[index].get() : nullptr;
  }

  Result<Peer*> at(fi_addr_t index) noexcept;
  Result<PeerRef> with_address(const SocketAddress& address) noexcept;

  // Follows the address vector. Returns the peer, if there is one at that address.
  PeerRef set_index(const SocketAddress& address, fi_addr_t index) noexcept;

  template <class Visit>
  void for_each(Visit visit) noexcept {
    for (auto next = by_address_.begin(); next != by_address_.end();) {
      const PeerRef peer{&next->second};
      visit(*peer);
      ++next;
    }
  }

  friend void intrusive_ptr_release(Peer* peer) noexcept;

 private:
  const core::Av* av_ = nullptr;
  std::unordered_map<SocketAddress, Peer, SocketAddressHash> by_address_;
  std::vector<PeerRef> by_index_;
};

inline void intrusive_ptr_add_ref(Peer* peer) noexcept {
  ++peer->references;
}

inline void intrusive_ptr_release(Peer* peer) noexcept {
  if (--peer->references == 0) [[unlikely]]
    peer->table->by_address_.erase(peer->address.identity());
}

}  // namespace forkverbs::rdm
