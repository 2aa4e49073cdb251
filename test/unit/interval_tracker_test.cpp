// SPDX-License-Identifier: BSD-2-Clause
#include <malloc.h>

#include <random>

#include "memory/address_space.hpp"
#include "memory/fork_guard.hpp"
#include "test/unit/memory_support.hpp"

namespace forkverbs::memory {
namespace {

// Real advice, which can be told to give up half-way as it does at vm.max_map_count.
class UnreliableAdvice final : public Marker {
 public:
  int mark(Range pages) noexcept override {
    if (!std::exchange(fail_next_mark, false)) return advice_.mark(pages);
    advice_.mark(advice_.widen({pages.start, pages.start + (pages.size() + 1) / 2}));
    return ENOMEM;
  }
  int unmark(Range pages) noexcept override { return fail_unmarks ? ENOMEM : advice_.unmark(pages); }
  Range widen(Range pages) noexcept override {
    ++widenings;
    return advice_.widen(pages);
  }

  bool fail_next_mark = false;
  bool fail_unmarks = false;
  int widenings = 0;

 private:
  ForkAdvice advice_;
};

// Does the same to a tracker and to a count for each page.
class Trial {
 public:
  Trial(size_t page_size, unsigned seed) : page_size_{page_size}, pages_{count, page_size}, random_{seed} {}

  void step() {
    const size_t choice = below(20);
    if (choice < 7) {
      acquire();
    } else if (choice < 15) {
      if (!held_.empty()) release(below(held_.size()));
    } else if (choice < 17) {
      fail_to_acquire();
    } else if (choice < 19) {
      map_again();
    } else {
      check_child();
    }
  }

  void release_all() {
    while (!held_.empty()) release(0);
    EXPECT_TRUE(tracker_.empty());
  }

  void compare() {
    const TrackerSection section;
    ASSERT_EQ(tracker_.hold_count(), held_.size());
    for (size_t page = 0; page < count; ++page) {
      ASSERT_EQ(tracker_.holds_any(pages_.range(page, 1)), holders_[page] != 0) << "page " << page;
    }
    const std::string actual = pages_.with_flag("dc");
    for (size_t page = 0; page < count; ++page) {
      if (advised_[page] == '?') advised_[page] = actual[page];
    }
    ASSERT_EQ(actual, advised_);
  }

 private:
  static constexpr size_t count = 12;
  struct Held {
    size_t first;
    size_t count;
    ForkGuard guard;
  };

  size_t below(size_t limit) { return random_() % limit; }

  Held pick() {
    const size_t first = below(count);
    return {first, 1 + below(std::min<size_t>(count - first, 4)), {}};
  }

  // Touches the same pages, and is aligned at about half of its ends.
  Range bytes_in(const Held& held) {
    const Range whole = pages_.range(held.first, held.count);
    return {whole.start + below(2) * below(page_size_ / 2), whole.end - below(2) * below(page_size_ / 2)};
  }

  void acquire() {
    Held held = pick();
    auto guard = tracker_.acquire(bytes_in(held));
    ASSERT_TRUE(guard) << guard.error();
    held.guard = std::move(*guard);
    for (size_t page = held.first; page < held.first + held.count; ++page) ++holders_[page];
    advised_.replace(held.first, held.count, held.count, '#');
    held_.push_back(std::move(held));
  }

  void release(size_t index) {
    Held& held = held_[index];
    const size_t heap_before = mallinfo2().uordblks;
    held.guard.reset();
    EXPECT_EQ(mallinfo2().uordblks, heap_before);
    for (size_t page = held.first; page < held.first + held.count; ++page) {
      if (--holders_[page] == 0) advised_[page] = '.';
    }
    held_.erase(held_.begin() + static_cast<ptrdiff_t>(index));
  }

  void fail_to_acquire() {
    const Held wanted = pick();
    advice_.fail_next_mark = true;
    EXPECT_EQ(tracker_.acquire(bytes_in(wanted)), fail(FI_ENOMEM));
    // A held page that was mapped again may have got its advice back.
    for (size_t page = wanted.first; page < wanted.first + wanted.count; ++page) {
      if (holders_[page] != 0 && advised_[page] == '.') advised_[page] = '?';
    }
  }

  void map_again() {
    const Held place = pick();
    pages_.map_again(place.first, place.count);
    advised_.replace(place.first, place.count, place.count, '.');
  }

  void check_child() {
    const auto parents = fork_tracker().acquire(Range::of(bystander_.range().data(), 1).value());
    expect_in_child([this] {
      EXPECT_TRUE(fork_tracker().empty());
      pages_.map_again(0, count);
      const auto own = fork_tracker().acquire(pages_.range());
      held_.clear();
      EXPECT_EQ(pages_.with_flag("dc"), std::string(count, '#'));
    });
  }

  size_t page_size_;
  Pages pages_;
  Pages bystander_{1};
  std::mt19937 random_;
  UnreliableAdvice advice_;
  IntervalTracker tracker_{advice_};
  std::vector<Held> held_;
  std::array<int, count> holders_{};
  std::string advised_ = std::string(count, '.');
};

class Tracker : public testing::TestWithParam<size_t> {
 protected:
  const size_t page_size = GetParam();
  const Pages pages{4, page_size};
  UnreliableAdvice advice;
  IntervalTracker tracker{advice};
};
INSTANTIATE_TEST_SUITE_P(Memory, Tracker, testing::ValuesIn(available_page_sizes()), page_size_name);

TEST_P(Tracker, AgreesWithAModelAndWithTheKernel) {
  // A guest is some twenty times slower.
  const unsigned seeds = getenv("FORKVERBS_TEST_GUEST") != nullptr ? 1 : 10;
  for (unsigned seed = 1; seed <= seeds; ++seed) {
    Trial trial{page_size, seed};
    for (int step = 0; step < 120; ++step) {
      SCOPED_TRACE(testing::Message() << "seed " << seed << ", step " << step);
      trial.step();
      trial.compare();
      if (HasFailure()) return;
    }
    trial.release_all();
    trial.compare();
  }
}

TEST_P(Tracker, KeepsAPageForAHolderThatCameSecond) {
  auto whole = tracker.acquire(pages.range(0, 3));
  auto part = tracker.acquire({pages.range(1, 1).start + page_size / 2, pages.range(1, 1).end - 8});
  whole->reset();
  EXPECT_EQ(pages.with_flag("dc"), ".#..");
  part->reset();
  EXPECT_EQ(pages.with_flag("dc"), "....");
}

TEST_P(Tracker, TakesARangeThatStraddlesTwoKindsOfMapping) {
  const Range ordinary = pages.range(0, 1);
  ASSERT_NE(mmap(ordinary.data(), ordinary.size(), PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
            MAP_FAILED);
  auto guard = tracker.acquire({ordinary.end - 100, ordinary.end + 100});
  ASSERT_TRUE(guard);
  EXPECT_EQ(pages.with_flag("dc"), "##..");
  const TrackerSection section;
  EXPECT_FALSE(tracker.holds_any({ordinary.start, ordinary.end - base_page_size()}));
  guard->reset();
  EXPECT_EQ(pages.with_flag("dc"), "....");
}

TEST_P(Tracker, LooksUpPageSizesOnlyForPartOfAHugePage) {
  EXPECT_TRUE(tracker.acquire({pages.range().start + 1, pages.range().start + page_size + 1}));
  EXPECT_EQ(advice.widenings, page_size == base_page_size() ? 0 : 1);
}

TEST_P(Tracker, RefusesARangeWithAHoleAndKeepsOtherHolds) {
  const auto other = tracker.acquire(pages.range(0, 1));
  munmap(pages.range(2, 1).data(), page_size);
  EXPECT_EQ(tracker.acquire(pages.range()), fail(FI_EFAULT));
  EXPECT_EQ(pages.with_flag("dc"), "#...");
  const auto later = tracker.acquire(pages.range(3, 1));
  EXPECT_EQ(pages.with_flag("dc"), "#..#");
}

TEST_P(Tracker, RemembersAdviceThatWouldNotComeOff) {
  const auto other = tracker.acquire(pages.range(1, 1));
  advice.fail_unmarks = true;
  tracker.acquire(pages.range(0, 3))->reset();
  const TrackerSection section;
  EXPECT_TRUE(tracker.holds_any(pages.range(2, 1)));
  tracker.retry_stuck();
  EXPECT_EQ(pages.with_flag("dc"), "###.");
  advice.fail_unmarks = false;
  tracker.retry_stuck();
  EXPECT_EQ(pages.with_flag("dc"), ".#..");
  EXPECT_FALSE(tracker.holds_any(pages.range(2, 1)));
}

TEST_P(Tracker, CanLeaveTheMarkToAnotherCounter) {
  tracker.acquire(pages.range(1, 2))->leave_marked();
  EXPECT_TRUE(tracker.empty());
  EXPECT_EQ(pages.with_flag("dc"), ".##.");
}

TEST(Range, RefusesToWrapAround) {
  const char byte = 0;
  EXPECT_EQ(Range::of(&byte, SIZE_MAX), fail(FI_EINVAL));
  EXPECT_EQ(Range::of(reinterpret_cast<void*>(UINTPTR_MAX - 100), 10), fail(FI_EINVAL));
  EXPECT_EQ(Range::of(&byte, 1)->rounded_out(base_page_size()).size(), base_page_size());
}

}  // namespace
}  // namespace forkverbs::memory
