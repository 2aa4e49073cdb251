// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "rdm/link.hpp"

namespace forkverbs::rdm {

class Engine;

// An endpoint's links, from their making to their end.
class LinkTable {
 public:
  // Completions that links may borrow room for, beyond their own shares.
  static constexpr size_t shared_room = 2048;

  explicit LinkTable(Engine& engine) noexcept : engine_{engine} {}

  size_t size() const noexcept { return links_.size(); }
  Link* find(uint32_t slot) const noexcept { return links_.find(slot); }
  [[gnu::cold]] Link* with_qp_number(uint32_t number) const noexcept;

  template <class Visit>
  void for_each(Visit visit) const noexcept {
    links_.for_each(visit);
  }

  // A link that was made must be closed.
  Result<Link*> make(PeerRef peer) noexcept;
  Status create_queue_pair(Link& link) noexcept;
  void establish(Link& link) noexcept;

  // Whether another work request may be posted.
  bool make_room(Link& link) noexcept { return link.ring.has_room() || borrow_room(link); }
  void return_room(Link& link) noexcept {
    if (link.ring.allowance() == SendRing::depth && link.ring.size() < SendRing::own_share) {
      link.ring.set_allowance(SendRing::own_share);
      room_ += loan;
    }
  }

  // Begins to close. What has begun on the link fails with `error` once the device has let go of it.
  // Requests that have not begun stay with the peer.
  [[gnu::cold]] void close(Link& link, int error) noexcept;

  // Closes a link that has failed, and fails the requests that waited for it too.
  [[gnu::cold]] void fail(Link& link, int error) noexcept;
  [[gnu::cold]] void distrust(Link& link, const char* offence) noexcept;

  bool has_closing() const noexcept { return !closing_.empty(); }

  // Takes each closing link a step further. Call it when the CQ was just empty. True if any moved.
  [[gnu::cold]] bool reap() noexcept;

  // Ends everything at once, without a word to the device. For a child, and for closing the endpoint.
  void drop_all(int error) noexcept;

  // Has tick() look at a link that waits on its peer.
  void watch(Link& link) noexcept {
    if (!link.Hook<Watched>::is_linked()) start_watching(link);
  }

  // True while there is reason to tick again.
  bool tick() noexcept;

 private:
  static constexpr size_t loan = SendRing::depth - SendRing::own_share;

  bool borrow_room(Link& link) noexcept;
  void start_watching(Link& link) noexcept;
  void tick_established(Link& link) noexcept;
  void destroy(Link& link) noexcept;

  Engine& engine_;
  IdTable<Link> links_;
  size_t room_ = shared_room;
  List<Link, Watched> watched_;
  List<Link, Closing> closing_;
};

}  // namespace forkverbs::rdm
