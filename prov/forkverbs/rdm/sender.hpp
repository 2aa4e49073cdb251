// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "rdm/link.hpp"

namespace forkverbs::rdm {

class Engine;

// Turns queued operations into frames and work requests, as credits, buffers and the ring allow, and hears
// the replies. Each `send_` step returns false if it must wait, having changed nothing that it cannot resume.
class Sender {
 public:
  explicit Sender(Engine& engine) noexcept : engine_{engine} {}

  // Sends all that the link has waiting and may send now.
  void pump(Link& link) noexcept;

  // A send completion.
  void complete(const ibv_wc& completion) noexcept;

  // Gives freed bounce buffers to the links that waited for them.
  void feed_starved() noexcept;

  // Replies. False if the peer had no business sending that.
  bool hear_done(Link& link, const wire::Body& body) noexcept;
  bool hear_clear(Link& link, const wire::Body& body) noexcept;

  // Null if there is none. The link is then pumped again when one comes free.
  BouncePool::Buffer* take_buffer(Link& link) noexcept;

 private:
  [[gnu::cold]] void complete_with_error(Link& link, const ibv_wc& completion) noexcept;
  bool drain(Link& link, List<Operation, InQueue>& queue) noexcept;
  bool advance(Link& link, Operation& operation) noexcept;

  bool send_message(Link& link, Operation& operation) noexcept;
  bool send_announce(Link& link, Operation& operation) noexcept;
  bool send_segments(Link& link, Operation& operation) noexcept;
  bool send_segment(Link& link, Operation& operation, wire::Type type, wire::Bytes prefix) noexcept;
  bool send_atomic(Link& link, Operation& operation) noexcept;
  bool send_clear(Link& link, Operation& operation) noexcept;
  bool send_done(Link& link, Operation& operation) noexcept;

  Engine& engine_;
  List<Link, Starved> starved_;
};

}  // namespace forkverbs::rdm
