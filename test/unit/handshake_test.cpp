// SPDX-License-Identifier: BSD-2-Clause
#include "protocol/native/handshake.hpp"

#include <gtest/gtest.h>

#include <deque>
#include <random>

namespace forkverbs::protocol::native::wire {
namespace {

using State = Standing::State;

TEST(Handshake, EachCaseOfTheSpecification) {
  const auto decision = [](Standing standing, uint64_t incarnation, uint32_t attempt = 5) {
    return decide(20, standing, {.incarnation = incarnation, .attempt = attempt});
  };
  for (const State state : {State::apart, State::resolving, State::asking, State::joined}) {
    EXPECT_EQ(decision({state}, 20), Decision::accept_self);
  }
  for (const uint64_t incarnation : {10, 30}) {
    EXPECT_EQ(decision({State::apart}, incarnation), Decision::accept);
    EXPECT_EQ(decision({State::resolving}, incarnation), Decision::accept);
    EXPECT_EQ(decision({State::joined, incarnation, 5}, incarnation, 4), Decision::duplicate);
    EXPECT_EQ(decision({State::joined, incarnation, 5}, incarnation, 5), Decision::duplicate);
    EXPECT_EQ(decision({State::joined, incarnation, 5}, incarnation, 6), Decision::replace);
    EXPECT_EQ(decision({State::joined, 15, 9}, incarnation, 1), Decision::replace);
  }
  EXPECT_EQ(decision({State::asking}, 10), Decision::crossed);
  EXPECT_EQ(decision({State::asking}, 30), Decision::accept);
}

// Two endpoints that both want a link, and decide() by themselves, over a network that keeps order only
// within one direction of one connection.
class Simulation {
 public:
  explicit Simulation(unsigned seed) : random_{seed} {
    for (Side& side : sides_) side.incarnation = random_();
  }

  // One random event. False if there is none left to happen.
  bool step() {
    std::vector<std::pair<Connection*, int>> possible;
    for (const int side : {0, 1}) {
      if (sides_[side].link == nullptr) possible.emplace_back(nullptr, side);
      for (Connection& connection : connections_) {
        if (!connection.inbox[side].empty()) possible.emplace_back(&connection, side);
      }
    }
    if (possible.empty()) return false;
    const auto [connection, side] = possible[random_() % possible.size()];
    connection != nullptr ? deliver(*connection, side) : connect(side);
    return true;
  }

  // The side forgets its connections and tells nobody. If it restarts, it is also somebody new.
  void lose_links(bool restarts) {
    const int side = static_cast<int>(random_() % 2);
    for (Connection& connection : connections_) {
      if (connection.phase[side] != Phase::unheard) connection.phase[side] = Phase::closed;
    }
    sides_[side].link = nullptr;
    if (restarts) sides_[side] = {.incarnation = random_()};
  }

  bool share_one_link() const {
    const auto is_open = [](const Connection& one) {
      return one.phase[0] != Phase::closed || one.phase[1] != Phase::closed;
    };
    const Connection* link = sides_[0].link;
    return link == sides_[1].link && link->phase == std::array{Phase::established, Phase::established} &&
           std::count_if(connections_.begin(), connections_.end(), is_open) == 1;
  }

  int established_links_closed = 0;

 private:
  enum class Phase : uint8_t { unheard, asking, accepting, established, closed };
  enum class Packet : uint8_t { request, answer, ready, end };

  struct Connection {
    std::array<Phase, 2> phase{};
    std::array<Hello, 2> hello{};
    std::array<std::deque<Packet>, 2> inbox;
  };

  struct Side {
    uint64_t incarnation = 0;
    uint64_t attempts = 0;
    bool is_resolving = false;
    Connection* link = nullptr;
  };

  void speak(Connection& connection, int side, Phase phase, Packet packet) {
    connection.phase[side] = phase;
    connection.hello[side] = {.incarnation = sides_[side].incarnation, .attempt = sides_[side].attempts};
    connection.inbox[1 - side].push_back(packet);
  }

  void connect(int side) {
    if (!std::exchange(sides_[side].is_resolving, true)) return;
    ++sides_[side].attempts;
    use(connections_.emplace_back(), side);
    speak(connections_.back(), side, Phase::asking, Packet::request);
  }

  void close(Connection& connection, int side) {
    established_links_closed += connection.phase[side] == Phase::established ? 1 : 0;
    if (sides_[side].link == &connection) sides_[side].link = nullptr;
    connection.phase[side] = Phase::closed;
    connection.inbox[1 - side].push_back(Packet::end);
  }

  void use(Connection& connection, int side) {
    if (Connection* old = sides_[side].link; old != nullptr && old != &connection) close(*old, side);
    sides_[side].link = &connection;
    sides_[side].is_resolving = false;
  }

  Standing standing_of(int side) const {
    const Connection* link = sides_[side].link;
    if (link == nullptr) return {sides_[side].is_resolving ? State::resolving : State::apart};
    if (link->phase[side] == Phase::asking) return {State::asking};
    return {State::joined, link->hello[1 - side].incarnation, link->hello[1 - side].attempt};
  }

  void deliver(Connection& connection, int side) {
    const Packet packet = connection.inbox[side].front();
    connection.inbox[side].pop_front();
    if (packet == Packet::end && connection.phase[side] == Phase::closed) return;
    if (packet == Packet::end || connection.phase[side] == Phase::closed) return close(connection, side);
    if (packet == Packet::request) {
      const Decision decision =
          decide(sides_[side].incarnation, standing_of(side), connection.hello[1 - side]);
      if (decision == Decision::crossed || decision == Decision::duplicate) return close(connection, side);
      if (decision == Decision::accept) use(connection, side);
      return speak(connection, side, Phase::accepting, Packet::answer);
    }
    use(connection, side);
    connection.phase[side] = Phase::established;
    if (packet == Packet::answer) connection.inbox[1 - side].push_back(Packet::ready);
  }

  std::mt19937_64 random_;
  std::array<Side, 2> sides_;
  std::deque<Connection> connections_;
};

bool settles(Simulation& simulation) {
  for (int steps = 0; steps < 500; ++steps) {
    if (!simulation.step()) return true;
  }
  return false;
}

// Closing an established link would fail the sends on it.
TEST(Handshake, CrossedRequestsEndInOneLinkAndCloseNoneThatWorked) {
  for (unsigned seed = 0; seed < 2000; ++seed) {
    Simulation simulation{seed};
    ASSERT_TRUE(settles(simulation) && simulation.share_one_link()) << "seed " << seed;
    ASSERT_EQ(simulation.established_links_closed, 0) << "seed " << seed;
  }
}

TEST(Handshake, ASideThatRestartsOrLosesItsLinkAtAnyMomentGetsAnother) {
  for (unsigned seed = 0; seed < 2000; ++seed) {
    Simulation simulation{seed};
    std::mt19937 random{seed};
    for (int loss = 0; loss < 3; ++loss) {
      for (unsigned steps = random() % 12; steps != 0; --steps) simulation.step();
      simulation.lose_links(random() % 2 == 0);
    }
    ASSERT_TRUE(settles(simulation) && simulation.share_one_link()) << "seed " << seed;
  }
}

}  // namespace
}  // namespace forkverbs::protocol::native::wire
