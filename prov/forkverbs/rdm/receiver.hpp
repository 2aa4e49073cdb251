// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "rdm/inbox.hpp"
#include "rdm/link.hpp"

namespace forkverbs::rdm {

class Engine;

// What became of an arriving frame.
enum class Outcome {
  handled,
  later,    // there is no room for it, and nothing was changed
  offence,  // the peer has broken the protocol
};

// A message that came before its receive.
struct Arrival : UnexpectedQueue::Entry {
  Envelope envelope;
  PeerRef sender;
  // What has come of an eager message.
  Payload payload;
  // Null once all of it is here.
  Operation* inbound = nullptr;
  bool is_claimed = false;
  void* claimed_by = nullptr;
};

// Brings messages and receives together.
class Receiver {
 public:
  explicit Receiver(Engine& engine) noexcept : engine_{engine} {}

  // For every frame that we send.
  uint8_t hold_flag() const noexcept { return hold_flag_; }

  // For a link's hello. If there is a hold, the peer may send nothing unannounced.
  bool hold_from_the_start(Link& link) const noexcept;

  Outcome hear_message(Link& link, const Envelope& envelope, wire::Bytes payload) noexcept;
  Outcome hear_start(Link& link, const Envelope& envelope, const wire::Body& body) noexcept;
  Outcome hear_announce(Link& link, const Envelope& envelope, const wire::Body& body) noexcept;
  // `inbound` is what the peer says that the segment belongs to, and may be null.
  Outcome hear_segment(Operation* inbound, wire::Bytes payload) noexcept;

  bool has_waiting(uint64_t flags) noexcept { return !queue(flags).empty(); }
  Arrival* find(uint64_t flags, const Pattern& pattern) noexcept {
    return static_cast<Arrival*>(queue(flags).find(pattern));
  }

  // Gives a waiting message to a receive that is not posted, or drops it if there is none.
  void deliver(Arrival& arrival, Receive* receive) noexcept;

  // Sets a message aside for a later receive with the same context.
  void claim(Arrival& arrival, void* context) noexcept;
  Arrival* claimed_by(void* context) noexcept;

  // For the OperationPool: an inbound message is whole, or has failed.
  void finish(Operation& inbound) noexcept;

  // The peer's index in the address vector has changed.
  void relabel(const Peer& peer) noexcept;

  // Ends the hold if enough has gone, as it may have with a link.
  void review_hold() noexcept;

  // Once no link is left.
  void drop_all() noexcept;

 private:
  UnexpectedQueue& queue(uint64_t flags) noexcept { return (flags & FI_TAGGED) != 0 ? tagged_ : untagged_; }

  Outcome keep_message(Link& link, const Envelope& envelope, wire::Bytes payload) noexcept;
  Operation* open_inbound(Link& link, const Envelope& envelope, uint32_t peer_id, bool is_eager) noexcept;
  Arrival* keep(Link& link, const Envelope& envelope, size_t bytes) noexcept;
  bool heeds_hold(Link& link) const noexcept;
  void fetch(Operation& inbound) noexcept;
  void start_fetching(Operation& inbound, const Status& attached) noexcept;
  void forget(Arrival& arrival) noexcept;
  void end_hold() noexcept;

  Engine& engine_;
  uint8_t hold_flag_ = 0;
  uint64_t hold_number_ = 0;
  size_t kept_bytes_ = 0;
  Slab<Arrival> arrivals_;
  UnexpectedQueue tagged_;
  UnexpectedQueue untagged_;
  List<UnexpectedQueue::Entry> claimed_;
};

}  // namespace forkverbs::rdm
