// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <array>
#include <atomic>
#include <cstring>
#include <span>

#include "test/device/rdm_node.hpp"

// Scenarios in which every process, or rank, runs the same function on a provider of its own.
namespace interop {

using namespace rdm_test;
using fabtests::Address;
using fabtests::require;

inline constexpr size_t max_ranks = 3;

enum class Kind { stock, alias, forkverbs };

// Memory that the ranks share, so that they meet without the provider's help.
struct Board {
  std::atomic<size_t> arrivals;
  std::array<std::array<std::byte, sizeof(Address)>, max_ranks> slots;
};

// One rank's view of the transfers from one rank to another.
struct Link {
  Node& node;
  fi_addr_t peer;
  bool is_sender;
  size_t sender;
  size_t receiver;
};

class Rank : public Network {
 public:
  Rank(Board& board, size_t index, std::span<const Kind> kinds)
      : board_{board}, index_{index}, kinds_{kinds} {}

  size_t index() const { return index_; }
  size_t count() const { return kinds_.size(); }
  Kind kind_of(size_t rank) const { return kinds_[rank]; }

  // Waits for the other ranks, and makes progress meanwhile.
  void barrier();

  // Returns what rank `owner` passed.
  template <class T>
  T value_of(size_t owner, T value) {
    static_assert(std::is_trivially_copyable_v<T> && sizeof value <= sizeof board_.slots[0]);
    std::memcpy(board_.slots[index_].data(), &value, sizeof value);
    barrier();
    std::memcpy(static_cast<void*>(&value), board_.slots[owner].data(), sizeof value);
    barrier();
    return value;
  }

  // The endpoint that the scenarios share, since a stock one is slow to open.
  Node& usual_node();
  // Joins the nodes of ranks 0 and 1.
  Link link(Node& node, size_t sender);
  // Runs `test` on the usual nodes, with each of the two ranks as the sender in turn.
  void both_ways(const std::function<void(const Link&)>& test);
  // One checked message.
  void pass(const Link& link, size_t size);
  // Closes a node, once every rank has finished with its own.
  void retire(Node& node);
  // Closes a node at once.
  void drop(Node& node);

 private:
  Board& board_;
  size_t index_;
  std::span<const Kind> kinds_;
  size_t barriers_ = 0;
  Node* usual_ = nullptr;
};

// The same bytes in every rank.
Bytes bytes_for(uint64_t seed, size_t size);
// Posts bytes_for(seed, how.size).
Transfer& send(Node& node, fi_addr_t to, const Send& how, uint64_t seed);
// Waits for that message.
Completion expect(Network& network, Transfer& received, size_t size, uint64_t seed);

struct Scenario {
  const char* name;
  void (*run)(Rank&);
  // It holds for any two ranks that agree on their settings, and runs when no scenario is named.
  bool is_general = true;
};
std::span<const Scenario> transfer_scenarios();
std::span<const Scenario> connection_scenarios();

}  // namespace interop
