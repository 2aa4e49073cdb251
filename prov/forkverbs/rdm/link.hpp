// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "base/id_table.hpp"
#include "transport/verbs/queue_pair.hpp"
#include "rdm/credits.hpp"
#include "rdm/handshake.hpp"
#include "rdm/operation.hpp"
#include "rdm/send_ring.hpp"

namespace forkverbs::rdm {

// Tags of the lists that a link can be on.
struct Watched;
struct Starved;
struct Closing;

// One RC connection to a peer.
struct Link : Hook<Watched>, Hook<Starved>, Hook<Closing> {
  enum class State : uint8_t {
    resolving,
    asking,
    accepting,
    established,
    // Closing takes a look at an empty CQ for each step, so that nothing that arrived is lost.
    flushing,
    flushed,
    destroyed,
  };

  // What a connection id's events are about.
  struct EventOwner {
    Link* link;
    bool is_probe;
  };

  bool is_closing() const noexcept { return state > State::established; }
  bool carries_requests() const noexcept { return peer->link == this; }
  bool has_work() const noexcept {
    return !replies.empty() || !peer->requests.empty() || credits.should_return();
  }

  Credits credits;
  uint32_t qp_number = 0;
  // The longest frame that goes inline.
  uint32_t inline_limit = 0;
  // A payload shorter than this goes inline, whatever precedes it.
  size_t plain_bound = 0;
  State state = State::resolving;
  // The peer has asked that every message be announced.
  bool is_held = false;
  // The peer broke the protocol, and nothing more of its is read.
  bool is_distrusted = false;
  // A post failed, so the ring no longer says what the device has.
  bool is_broken = false;
  bool is_own_echo = false;
  // We have stopped asking the peer to hold, and it has yet to hear.
  bool owes_news = false;
  // The last pump left something unsent.
  bool is_stalled = false;
  wire::Hello peer_hello{};
  PeerRef peer;
  transport::CmId id;
  transport::QueuePair qp;
  Windows windows;
  // The key that the frame being handled has invalidated.
  std::optional<uint32_t> invalidated_key;
  uint32_t slot = 0;
  // Why it closed.
  int error = 0;

  // Replies, and the reads of announced messages. They go ahead of requests and need no credit.
  List<Operation, InQueue> replies;
  size_t unsent_replies = 0;
  size_t bounce_buffers = 0;
  List<Operation, OnLink> operations;
  IdTable<Operation> awaiting;
  // The eager message whose next segment comes next.
  Operation* assembling = nullptr;
  size_t announced = 0;
  // Eager messages kept since we asked for a hold, and which hold that was.
  uint32_t kept_despite_hold = 0;
  uint64_t hold_number = 0;
  // The NIC's keys for regions that the peer inherited.
  std::unordered_map<uint64_t, uint32_t> inherited_keys;

  // Ticks without a sign of life, or since closing began.
  unsigned quiet_for = 0;
  transport::CmId probe;
  EventOwner own_events{this, false};
  EventOwner probe_events{this, true};

  SendRing ring;
};

}  // namespace forkverbs::rdm
