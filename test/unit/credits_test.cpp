// SPDX-License-Identifier: BSD-2-Clause
#include "rdm/credits.hpp"

#include <gtest/gtest.h>

#include <array>
#include <deque>
#include <random>

namespace forkverbs::rdm {
namespace {

struct Frame {
  bool is_request;
  uint16_t returned;
};

// One end of a link, beside a model that only counts what has gone and come.
struct End {
  Credits credits;
  std::deque<Frame> in_flight;
  size_t wanted = 0;
  size_t sent = 0;
  size_t repaid = 0;
  size_t heard = 0;
  size_t given_back = 0;
  size_t credit_frames = 0;

  void post(bool is_request) {
    if (is_request) credits.spend();
    sent += is_request ? 1 : 0;
    in_flight.push_back({is_request, credits.take_owed()});
    ASSERT_EQ(in_flight.back().returned, heard - given_back);
    given_back = heard;
  }

  bool send() {
    EXPECT_EQ(credits.can_spend(), sent - repaid < wire::window);
    if (sent == wanted || !credits.can_spend()) return false;
    post(true);
    return true;
  }

  bool hear(End& other) {
    if (other.in_flight.empty()) return false;
    const Frame frame = other.in_flight.front();
    other.in_flight.pop_front();
    EXPECT_TRUE(credits.admit(frame.is_request, frame.returned));
    heard += frame.is_request ? 1 : 0;
    repaid += frame.returned;
    if (credits.should_return()) {
      post(false);
      ++credit_frames;
    }
    return true;
  }
};

TEST(Credits, AgreeWithPlainCountsAndNeverDeadlock) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random{seed};
    std::array<End, 2> ends;
    for (End& end : ends) {
      end.credits.open();
      end.wanted = random() % 3 == 0 ? 0 : random() % 600;
    }
    const auto act = [&](unsigned action) {
      End& end = ends[action % 2];
      return action < 2 ? end.send() : end.hear(ends[1 - action % 2]);
    };
    for (bool moved = true; moved;) {
      // A burst of one action lets either side run far ahead.
      const unsigned action = random() % 4;
      for (unsigned burst = random() % 100; burst != 0 && act(action);) --burst;
      moved = act(0) || act(1) || act(2) || act(3);
    }
    for (const int side : {0, 1}) {
      ASSERT_EQ(ends[side].heard, ends[1 - side].wanted);
      ASSERT_LE(ends[side].credit_frames, ends[side].heard / (wire::window / 2));
    }
  }
}

TEST(Credits, ThereAreNoneBeforeTheLinkOpens) {
  EXPECT_FALSE(Credits{}.can_spend());
}

TEST(Credits, APeerThatOverdrawsIsCaught) {
  Credits credits;
  credits.open();
  for (int i = 0; i < wire::window; ++i) ASSERT_TRUE(credits.admit(true, 0));
  EXPECT_TRUE(credits.admit(false, 0));
  EXPECT_FALSE(credits.admit(true, 0));
}

TEST(Credits, APeerThatReturnsTooManyIsCaught) {
  for (const uint16_t returned : {2, 3, UINT16_MAX}) {
    Credits credits;
    credits.open();
    credits.spend();
    credits.spend();
    EXPECT_EQ(credits.admit(false, returned), returned == 2);
  }
}

}  // namespace
}  // namespace forkverbs::rdm
