// SPDX-License-Identifier: BSD-2-Clause
#include <alloca.h>
#include <malloc.h>
#include <pthread.h>

#include <fstream>
#include <random>

#include "memory/address_space.hpp"
#include "memory/fork_guard.hpp"
#include "test/unit/memory_support.hpp"

namespace forkverbs::memory {
namespace {

size_t heap_in_use() {
#if __GLIBC_PREREQ(2, 33)
  return mallinfo2().uordblks;
#else
  return static_cast<unsigned>(mallinfo().uordblks);
#endif
}

// Real advice, which can be told to give up half-way as it does at vm.max_map_count.
class UnreliableAdvice final : public ForkAdvice {
 public:
  int mark(Range pages) noexcept override {
    if (!std::exchange(fail_next_mark, false)) return ForkAdvice::mark(pages);
    ForkAdvice::mark(widen({pages.start, pages.start + (pages.size() + 1) / 2}));
    return ENOMEM;
  }
  int unmark(Range pages) noexcept override { return fail_unmarks ? ENOMEM : ForkAdvice::unmark(pages); }

  bool fail_next_mark = false;
  bool fail_unmarks = false;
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
    } else if (choice < 18) {
      change_own_advice();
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
    const size_t heap_before = heap_in_use();
    held.guard.reset();
    EXPECT_EQ(heap_in_use(), heap_before);
    for (size_t page = held.first; page < held.first + held.count; ++page) {
      if (--holders_[page] == 0 && !programs_[page]) advised_[page] = '.';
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

  void change_own_advice() {
    const Held place = pick();
    const bool on = below(3) != 0;
    for (size_t page = place.first; page < place.first + place.count; ++page) {
      if (holders_[page] != 0) continue;
      ASSERT_EQ(madvise(pages_.range(page, 1).data(), page_size_, on ? MADV_DONTFORK : MADV_DOFORK), 0);
      programs_[page] = on;
      advised_[page] = on ? '#' : '.';
    }
  }

  void map_again() {
    const Held place = pick();
    for (size_t page = place.first; page < place.first + place.count; ++page) {
      if (programs_[page]) return;
    }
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
  std::array<bool, count> programs_{};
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

TEST_P(Tracker, TakesAnotherKindOfPageInThePlaceOfAHeldOne) {
  const Range place = pages.range(1, 1);
  ASSERT_NE(mmap(place.data(), page_size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
            MAP_FAILED);
  auto stale = tracker.acquire({place.start, place.start + 1});
  pages.map_again(1, 1);
  auto fresh = tracker.acquire({place.start, place.start + 1});
  ASSERT_TRUE(fresh);
  stale->reset();
  EXPECT_EQ(pages.with_flag("dc"), ".#..");
  fresh->reset();
  EXPECT_EQ(pages.with_flag("dc"), "....");
}

TEST_P(Tracker, NoticesThatTheProgramsAdviceWentWithItsMapping) {
  madvise(pages.range().data(), pages.range().size(), MADV_DONTFORK);
  auto stale = tracker.acquire(pages.range(0, 3));
  pages.map_again(1, 1);
  tracker.acquire(pages.range())->reset();
  stale->reset();
  EXPECT_EQ(pages.with_flag("dc"), "#.##");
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

size_t reads_so_far() {
  std::ifstream io{"/proc/self/io"};
  std::string word;
  while (io >> word && word != "syscr:") continue;
  size_t count = 0;
  io >> count;
  return count;
}

TEST(Advice, IsFoundOnBasePagesWithoutReadingProcfs) {
  const Pages pages{12};
  prepare_to_split(pages.range());
  madvise(pages.range(8, 2).data(), 2 * base_page_size(), MADV_DONTFORK);
  const size_t first_count = reads_so_far();
  if (first_count == 0) GTEST_SKIP() << "this kernel does not count reads";
  const size_t second_count = reads_so_far();
  {
    ForkAdvice advice;
    IntervalTracker tracker{advice};
    std::vector<ForkGuard> guards;
    for (const size_t page : {1, 3, 2, 0}) guards.push_back(tracker.acquire(pages.range(page, 1)).value());
    guards.push_back(tracker.acquire(pages.range()).value());
  }
  EXPECT_EQ(reads_so_far() - second_count, second_count - first_count);
  EXPECT_EQ(pages.with_flag("dc"), "........##..");
}

TEST(Advice, TheProbeNeverGrowsAMapping) {
  const Pages pages{4};
  munmap(pages.range(2, 2).data(), 2 * base_page_size());
  EXPECT_EQ(span_of(pages.range(0, 2)), Span::one_mapping);
  EXPECT_EQ(in_first_mapping(pages.range()), pages.range(0, 2));
  EXPECT_FALSE(is_fully_mapped(pages.range(2, 1)));
}

size_t stack_size() {
  pthread_attr_t attributes;
  size_t size = 0;
  pthread_getattr_np(pthread_self(), &attributes);
  pthread_attr_getstacksize(&attributes, &size);
  pthread_attr_destroy(&attributes);
  return size;
}

[[gnu::noinline]] void touch_stack(size_t depth) {
  *static_cast<volatile char*>(alloca(depth)) = 0;
}

// The buffer starts near the top of a page, so that the calls which advise it stay within that page.
[[gnu::noinline]] void hold_while_the_stack_grows(size_t depth) {
  const auto here = reinterpret_cast<uintptr_t>(__builtin_frame_address(0));
  const auto buffer = reinterpret_cast<uintptr_t>(alloca(depth + here % base_page_size() + 256));
  const auto guard = withhold({buffer, buffer + depth}, Tracking::off);
  touch_stack(4 * base_page_size());
}

TEST(Advice, LeavesTheMainStackInOnePiece) {
  expect_in_child([] {
    const size_t before = stack_size();
    // The first time may go deeper, in the dynamic linker.
    for (const size_t mebibytes : {2, 3}) hold_while_the_stack_grows(mebibytes << 20);
    EXPECT_EQ(stack_size(), before);
    for (MappingReader reader; const auto mapping = reader.next();) {
      const auto here = reinterpret_cast<uintptr_t>(&before);
      EXPECT_FALSE(mapping->withheld && mapping->range.overlaps({here - before, here}));
    }
  });
}

TEST(Range, RefusesToWrapAround) {
  const char byte = 0;
  EXPECT_EQ(Range::of(&byte, SIZE_MAX), fail(FI_EINVAL));
  EXPECT_EQ(Range::of(reinterpret_cast<void*>(UINTPTR_MAX - 100), 10), fail(FI_EINVAL));
  EXPECT_EQ(Range::of(&byte, 1)->rounded_out(base_page_size()).size(), base_page_size());
}

}  // namespace
}  // namespace forkverbs::memory
