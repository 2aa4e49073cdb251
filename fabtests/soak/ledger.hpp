// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <array>
#include <atomic>
#include <cstdio>
#include <exception>

#include "fabtests/common/domain.hpp"

namespace fabtests::soak {

inline constexpr size_t largest_message = size_t{4} << 20;

// Each lane is a thread of the client. It has two seats: one of its own, and one for its children in turn.
inline constexpr size_t lane_count = 4;
inline constexpr size_t seat_count = 2 * lane_count;

constexpr bool is_for_children(size_t seat) {
  return seat % 2 == 1;
}
constexpr fi_ep_type type_of_lane(size_t lane) {
  return lane % 2 == 0 ? FI_EP_RDM : FI_EP_MSG;
}

// Names a message. On RDM it travels as the tag.
struct Label {
  uint8_t seat;
  // Which of the seat's streams.
  uint32_t turn;
  uint32_t sequence;

  static constexpr uint32_t turn_mask = (1U << 24) - 1;
  uint64_t tag() const { return uint64_t{seat} << 56 | uint64_t{turn & turn_mask} << 32 | sequence; }
  static Label of(uint64_t tag) {
    return {static_cast<uint8_t>(tag >> 56), static_cast<uint32_t>(tag >> 32) & turn_mask,
            static_cast<uint32_t>(tag)};
  }
};

// One process's messages to the server, which echoes each.
struct Stream {
  std::atomic<uint32_t> turn;
  // Its process is to be killed.
  std::atomic<bool> is_doomed;
  std::atomic<bool> is_over;
  // The messages, from the first, whose sends have succeeded, and those that the server has received.
  std::atomic<uint32_t> confirmed;
  std::atomic<uint32_t> received;
  // One past the latest that the server has seen, though there be gaps.
  std::atomic<uint32_t> seen;
  Address address;
};

// The books, in memory that all the processes share, so that they outlive a process that is killed.
struct Ledger {
  // A dead child's last messages may arrive during its successors' turns.
  static constexpr size_t remembered_turns = 64;

  uint64_t seed;
  Address rdm_server;
  std::array<Address, seat_count> listeners;
  std::array<std::atomic<uint32_t>, seat_count> current_turn;
  std::array<std::array<Stream, remembered_turns>, seat_count> streams;

  // Those that the server has open.
  std::atomic<size_t> child_connections;

  std::atomic<uint64_t> sent;
  std::atomic<uint64_t> received;
  std::atomic<uint64_t> bytes;
  std::atomic<uint64_t> failed;
  std::atomic<uint64_t> forks;
  std::atomic<uint64_t> kills;

  std::atomic_flag is_fault_claimed;
  std::atomic<bool> has_fault;
  std::array<char, 512> fault;

  Stream& stream_of(const Label& label) { return streams.at(label.seat)[label.turn % remembered_turns]; }

  // The length is part of it, so that a message that is cut short shows.
  uint64_t pattern_of(const Label& label, size_t length) const {
    return (seed * 0x9e3779b97f4a7c15 + label.tag()) * 0xd1342543de82ef95 + length;
  }

  // Runs a thread's body, and keeps the first failure of any.
  template <class Body>
  void guard(const char* who, Body body) {
    try {
      body();
    } catch (const std::exception& error) {
      if (is_fault_claimed.test_and_set()) return;
      std::snprintf(fault.data(), fault.size(), "%s: %s", who, error.what());
      has_fault = true;
    }
  }
};

}  // namespace fabtests::soak
