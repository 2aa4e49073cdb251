// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "rdm/link_table.hpp"

namespace forkverbs::rdm {

// The only caller of ibv_post_send. It holds back frames that the application marked FI_MORE, so that they
// go to the device in one chain with the next that is not.
class Doorbell {
 public:
  static constexpr size_t max_inline = 256;

  explicit Doorbell(LinkTable& links) noexcept : links_{links} {}

  // The caller has seen to room in the ring. If the device refuses, the link soon fails, and the request
  // with it.
  void post(Link& link, ibv_send_wr& request, const Posted& posted, bool signalled) noexcept {
    link.ring.push(request, posted, signalled);
    if (held_count_ != 0) [[unlikely]]
      return post_after_held(link, request);
    ring(link, request);
  }

  // For an inline send. Takes a copy of its bytes.
  void hold(Link& link, ibv_send_wr& request, const Posted& posted, bool signalled) noexcept;

  void ring_if_pending() noexcept {
    if (held_count_ != 0) [[unlikely]]
      ring_held();
  }

  // An empty write. The peer's NIC acknowledges it, with no help from its process.
  void post_marker(Link& link) noexcept;

 private:
  struct Held {
    ibv_send_wr request;
    ibv_sge gather;
    std::array<std::byte, max_inline> bytes;
  };

  void ring(Link& link, ibv_send_wr& first) noexcept {
    ibv_send_wr* refused;
    if (const int result = ibv_post_send(link.qp.get(), &first, &refused); result != 0) [[unlikely]]
      mark_broken(link, result);
  }

  void post_after_held(Link& link, ibv_send_wr& request) noexcept;
  void ring_held() noexcept;
  [[gnu::cold]] void mark_broken(Link& link, int result) noexcept;

  size_t held_count_ = 0;
  Link* held_link_ = nullptr;
  LinkTable& links_;
  std::array<Held, 15> held_;
};

}  // namespace forkverbs::rdm
