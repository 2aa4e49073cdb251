// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "rdm/limits.hpp"
#include "rdm/payload.hpp"
#include "rdm/peer.hpp"
#include "rdm/windows.hpp"

namespace forkverbs::rdm {

class Engine;
struct Arrival;
struct Receive;

// Tags the hook by which a link knows the operations that have begun on it.
struct OnLink;

// Work that takes more than one inline frame. It ends when it has nothing left to send, awaits nothing,
// and has nothing posted.
struct Operation : Hook<InQueue>, Hook<OnLink>, core::PinRequest {
  enum class Role : uint8_t {
    transmit,  // the application's send, RMA or atomic
    inbound,   // our side of a peer's segmented or announced message
    reply,
  };

  // What it sends when its turn comes.
  enum class Step : uint8_t { message, more, data, write, read, notice, atomic, clear, done };

  enum class Awaits : uint8_t {
    nothing,
    key,
    done,
    clear_or_done,
    receive,  // the application has yet to post one
    pins,
    data,
  };

  IovList iov() const noexcept { return {parts.data(), part_count}; }
  bool has_key(size_t part) const noexcept { return (keyed_parts >> part & 1U) != 0; }
  bool is_queued() const noexcept { return Hook<InQueue>::is_linked(); }
  void leave_queue() noexcept { Hook<InQueue>::unlink(); }

  Role role;
  Step step;
  Awaits awaits = Awaits::nothing;
  wire::Verdict verdict = wire::Verdict::success;
  uint8_t part_count = 0;
  uint8_t keyed_parts = 0;
  uint8_t range_count = 0;
  // The first ranges, whose keys are the NIC's own by now.
  uint8_t resolved_ranges = 0;
  // Of an announced message: its ranges go through windows, and so many of those are bound.
  bool uses_windows = false;
  uint8_t bound_windows = 0;
  // What the peer calls it in a reply, and what we call the peer's.
  uint32_t id = wire::no_id;
  uint32_t peer_id = wire::no_id;
  uint32_t posted = 0;
  int error = 0;
  int provider_error = 0;

  // Null until it has begun.
  Link* link = nullptr;
  // Of a transmit.
  PeerRef peer;
  void* context;
  uint64_t flags = 0;
  // A tag, a key or an atomic's code, as in wire::Details.
  uint64_t subject = 0;
  uint64_t data = 0;
  // The bytes to move, and those moved so far.
  size_t length = 0;
  size_t offset = 0;

  // Of an inbound message: its length before any truncation, and where it goes. Neither, if discarded.
  size_t message_length;
  Receive* receive = nullptr;
  Arrival* arrival = nullptr;
  // While it awaits pins.
  Engine* engine;

  Payload payload;
  std::array<iovec, max_parts> parts;
  // Where the NIC may use a part directly. Otherwise its bytes are copied.
  std::array<uint32_t, max_parts> local_keys;
  std::array<wire::Range, wire::max_ranges> ranges;
  std::array<Windows::Window, max_parts> windows;
};

}  // namespace forkverbs::rdm
