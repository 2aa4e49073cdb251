// SPDX-License-Identifier: BSD-2-Clause
#include "memory/unmap_monitor.hpp"

#include <fcntl.h>
#include <sys/shm.h>

#include <filesystem>
#include <thread>

#include "base/kernel.hpp"
#include "base/log.hpp"
#include "memory/fork_guard.hpp"
#include "test/unit/memory_support.hpp"

namespace forkverbs::memory {
namespace {

std::vector<Range> read_all(const UnmapLog& log, UnmapLog::Cursor& cursor) {
  std::vector<Range> ranges;
  log.read(cursor, [&](Range range) { ranges.push_back(range); });
  return ranges;
}

TEST(UnmapLog, TellsAReaderThatFellBehindThatEverythingWent) {
  UnmapLog log;
  UnmapLog::Cursor prompt;
  UnmapLog::Cursor late;
  for (uintptr_t i = 0; i <= UnmapLog::capacity; ++i) {
    log.begin_writing();
    EXPECT_TRUE(log.has_news(prompt.version));
    log.write({i, i + 1});
    log.end_writing();
    EXPECT_EQ(read_all(log, prompt), (std::vector<Range>{{i, i + 1}}));
    EXPECT_FALSE(log.has_news(prompt.version));
  }
  EXPECT_EQ(read_all(log, late), std::vector<Range>{all_addresses});
  EXPECT_TRUE(read_all(log, late).empty());
}

class Monitor : public testing::Test {
 protected:
  void SetUp() override {
    const auto joined = UnmapMonitor::join();
    if (!joined) GTEST_SKIP() << "userfaultfd is not permitted here: " << error_text(joined.error());
    monitor = *joined;
    cursor_ = monitor->log().settled();
  }

  void TearDown() override {
    watches_.clear();
    if (monitor != nullptr) monitor->leave();
  }

  void watch(Range bytes) { watches_.push_back(monitor->watch(bytes).value()); }

  // Looks at once, as a cache does.
  bool saw_go(Range range) {
    return std::ranges::any_of(read_all(monitor->log(), cursor_),
                               [&](Range gone) { return gone.overlaps(range); });
  }

  const size_t page_size = base_page_size();
  const Pages pages{4};
  UnmapMonitor* monitor = nullptr;

 private:
  UnmapLog::Cursor cursor_;
  std::vector<UnmapMonitor::Watch> watches_;
};

TEST_F(Monitor, KnowsOfEachChangeByTheTimeItReturns) {
  const Range page = pages.range(1, 1);
  const std::array<std::function<void()>, 5> changes{
      [&] { munmap(page.data(), page_size); }, [&] { pages.map_again(1, 1); },
      [&] { madvise(page.data(), page_size, MADV_DONTNEED); },
      [&] { madvise(page.data(), page_size, MADV_FREE); },
      [&] {
        mremap(page.data(), page_size, page_size, MREMAP_MAYMOVE | MREMAP_FIXED, pages.range(3, 1).data());
      }};
  for (size_t round = 0; round < 50; ++round) {
    pages.map_again(0, 4);
    const auto watched = monitor->watch(page);
    saw_go(page);
    ASSERT_FALSE(saw_go(page));
    changes[round % changes.size()]();
    ASSERT_TRUE(saw_go(page)) << "round " << round;
  }
}

TEST_F(Monitor, SeesTheBreakComeDown) {
  const auto grown = static_cast<intptr_t>(3 * page_size);
  const Range top = Range::of(static_cast<char*>(sbrk(grown)) + 2 * page_size, page_size).value();
  const auto watched = monitor->watch(top);
  sbrk(-grown);
  EXPECT_TRUE(watched);
  EXPECT_TRUE(saw_go(top));
}

TEST_F(Monitor, LetsTheKernelWriteToDiscardedPages) {
  watch(pages.range());
  madvise(pages.range().data(), pages.range().size(), MADV_DONTNEED);
  const fabtests::Channel zeroes{open("/dev/zero", O_RDONLY)};
  EXPECT_EQ(read(zeroes.fd(), pages.range().data(), page_size), static_cast<ssize_t>(page_size));
}

TEST_F(Monitor, StopsWatchingWithTheLastWatch) {
  watch(pages.range(1, 1));
  EXPECT_TRUE(monitor->watch(pages.range(0, 3)));
  EXPECT_EQ(pages.with_flag("uw"), ".#..");
}

TEST_F(Monitor, JoinsNearbyWatchesSoThatTheyShareAMapping) {
  const Pages many{1000};
  for (const size_t page : {4, 8, 1, 900}) watch(many.range(page, 1));
  const std::string watched = many.with_flag("uw");
  EXPECT_TRUE(watched.starts_with(".########.")) << watched;
  EXPECT_EQ(std::ranges::count(watched, '#'), 9);
}

TEST_F(Monitor, DoesNotJoinAcrossAFileMapping) {
  const fabtests::Channel program{open("/proc/self/exe", O_RDONLY)};
  ASSERT_NE(mmap(pages.range(1, 1).data(), page_size, PROT_READ, MAP_PRIVATE | MAP_FIXED, program.fd(), 0),
            MAP_FAILED);
  watch(pages.range(0, 1));
  watch(pages.range(3, 1));
  EXPECT_EQ(pages.with_flag("uw"), "#..#");
}

TEST_F(Monitor, LeavesAnotherUserfaultfdsMemoryAlone) {
  auto stale = monitor->watch(pages.range());
  pages.map_again(0, 4);
  Userfault other;
  ASSERT_TRUE(other.open());
  ASSERT_EQ(other.mark(pages.range()), 0);
  EXPECT_EQ(monitor->watch(pages.range()), fail(FI_EBUSY));
  stale->reset();
  UnmapMonitor::sweep_if_running();
  EXPECT_EQ(pages.with_flag("uw"), "####");
}

TEST_F(Monitor, RefusesSystemVMemoryWhichGoesWithoutAnEvent) {
  for (const size_t size : available_page_sizes()) {
    const int segment = shmget(IPC_PRIVATE, size, 0600 | (size == page_size ? 0 : SHM_HUGETLB));
    ASSERT_GE(segment, 0);
    void* start = shmat(segment, nullptr, 0);
    shmctl(segment, IPC_RMID, nullptr);
    EXPECT_FALSE(monitor->watch(Range::of(start, 100).value())) << size;
    shmdt(start);
  }
}

TEST_F(Monitor, SweepsMarksThatMremapCarriedAway) {
  const Range old_place = pages.range(0, 1);
  auto guard = fork_tracker().acquire(old_place);
  auto watched = monitor->watch(old_place);
  mremap(old_place.data(), page_size, 2 * page_size, MREMAP_MAYMOVE | MREMAP_FIXED, pages.range(2, 2).data());
  guard->reset();
  watched->reset();
  ASSERT_EQ(pages.with_flag("dc"), "..##");
  UnmapMonitor::sweep_if_running();
  EXPECT_EQ(pages.with_flag("dc"), "....");
  EXPECT_EQ(pages.with_flag("uw"), "....");
}

TEST_F(Monitor, AChildHasItsOwnAndLeavesItsParentsAlone) {
  auto parents = monitor->watch(pages.range());
  expect_in_child([&] {
    parents->reset();
    monitor = UnmapMonitor::join().value();
    UnmapLog::Cursor cursor = monitor->log().settled();
    watch(pages.range(0, 1));
    pages.map_again(0, 1);
    EXPECT_EQ(read_all(monitor->log(), cursor), std::vector<Range>{pages.range(0, 1)});
  });
  EXPECT_FALSE(saw_go(pages.range()));
  EXPECT_EQ(pages.with_flag("uw"), "####");
}

TEST_F(Monitor, KnowsOfAnUnmapThatHasNotReturned) {
  Userfault unread;
  ASSERT_TRUE(unread.open());
  ASSERT_EQ(unread.mark(pages.range()), 0);
  EXPECT_EQ(unread.may_have_event_under_way(), !kernel_is_at_least("5.15"));
  std::thread unmapper{[&] { pages.map_again(0, 4); }};
  for (fabtests::Deadline deadline; !unread.may_have_event_under_way();) deadline.pause("the event");
  unread.close();
  unmapper.join();
}

TEST_F(Monitor, ItsThreadAndFilesGoWithTheLastMember) {
  const auto entries = [](const char* folder) {
    return std::distance(std::filesystem::directory_iterator{folder}, {});
  };
  const auto files = entries("/proc/self/fd");
  const auto threads = entries("/proc/self/task");
  std::exchange(monitor, nullptr)->leave();
  EXPECT_EQ(entries("/proc/self/fd"), files - 2);
  for (fabtests::Deadline deadline; entries("/proc/self/task") >= threads;)
    deadline.pause("the thread's end");
}

}  // namespace
}  // namespace forkverbs::memory
