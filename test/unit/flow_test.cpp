// SPDX-License-Identifier: BSD-2-Clause
#include <gtest/gtest.h>

#include <array>
#include <deque>
#include <random>

#include "protocol/native/flow_control.hpp"

namespace forkverbs::protocol::native {
namespace {

struct Frame {
  bool is_control;
  uint32_t credits;
  Flow::Control control;
};

// One end of a connection, which sends as the dispatcher does.
struct End {
  Flow flow;
  std::deque<Frame> in_flight;
  size_t wanted = 0;
  size_t sent = 0;
  size_t heard = 0;

  void post(bool is_control) {
    in_flight.push_back({is_control, flow.owed(), flow.next_control()});
    flow.sent();
    if (is_control) flow.control_sent(in_flight.back().control);
  }

  bool send() {
    if ((flow.has_news() || flow.should_return()) && flow.can_send_control()) {
      post(true);
    } else if (!flow.has_news() && sent < wanted && flow.can_send()) {
      post(false);
      ++sent;
    } else {
      return false;
    }
    return true;
  }

  bool hear(End& other) {
    if (other.in_flight.empty()) return false;
    EXPECT_LE(other.in_flight.size(), flow.window()) << "a frame has no buffer";
    const Frame frame = other.in_flight.front();
    other.in_flight.pop_front();
    EXPECT_FALSE(flow.is_overdrawn());
    if (frame.is_control) {
      EXPECT_TRUE(frame.control.released == 0 || flow.narrow(frame.control.released));
      flow.control_received(frame.control.flags);
    }
    flow.received(frame.credits);
    heard += frame.is_control ? 0 : 1;
    return true;
  }
};

// The loop ends only if control frames stop calling for one another.
TEST(Flow, NeverOverrunsItsBuffersOrDeadlocksAsWindowsChange) {
  for (unsigned seed = 0; seed < 1000; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random{seed};
    std::array<End, 2> ends;
    for (const int side : {0, 1}) {
      ends[side].flow.widen(wire::min_window + (random() % 2 == 0 ? 0 : random() % 62));
      ends[1 - side].flow.open(ends[side].flow.take_owed());
      ends[side].wanted = random() % 3 == 0 ? 0 : random() % 300;
    }
    const auto act = [&](unsigned action) {
      End& end = ends[action % 2];
      return action < 2 ? end.send() : end.hear(ends[1 - action % 2]);
    };
    for (int changes = 10; act(0) || act(1) || act(2) || act(3);) {
      // A burst of one action lets either side run far ahead.
      const unsigned action = random() % 4;
      for (unsigned burst = random() % 50; burst != 0 && act(action);) --burst;
      if (random() % 4 != 0 || changes-- <= 0) continue;
      Flow& flow = ends[random() % 2].flow;
      random() % 2 == 0 ? flow.widen(random() % 8) : flow.add_news(wire::recall_flag);
    }
    for (const int side : {0, 1}) ASSERT_EQ(ends[side].heard, ends[1 - side].wanted);
  }
}

TEST(Flow, HasNoCreditBeforeItOpens) {
  EXPECT_FALSE(Flow{}.can_send_control());
}

TEST(Flow, CatchesAPeerThatOverdrawsOrReleasesTooMany) {
  Flow flow;
  flow.widen(8);
  flow.take_owed();
  EXPECT_FALSE(flow.narrow(6));
  for (int i = 0; i < 8; ++i) {
    ASSERT_FALSE(flow.is_overdrawn());
    flow.received(0);
  }
  EXPECT_TRUE(flow.is_overdrawn());
  EXPECT_FALSE(flow.narrow(1));
}

}  // namespace
}  // namespace forkverbs::protocol::native
