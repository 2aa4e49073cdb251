// SPDX-License-Identifier: BSD-2-Clause
#include <fcntl.h>
#include <sys/shm.h>

#include <filesystem>
#include <thread>

#include "base/kernel.hpp"
#include "memory/watched_memory.hpp"
#include "test/unit/memory_support.hpp"

namespace forkverbs::memory {
namespace {

using Kind = MemoryEvent::Kind;
using State = Userfault::State;

TEST(UnmapLog, TellsAReaderThatFellBehindThatEventsWereLost) {
  const auto log = std::make_unique<UnmapLog>();
  const auto last_kind_after = [&](size_t events) {
    log->begin_writing();
    for (uintptr_t i = 0; i < events; ++i) log->write({Kind::unmapped, {i, i + 1}});
    log->end_writing();
    EXPECT_TRUE(log->has_news());
    std::optional<Kind> last;
    log->read([&](const MemoryEvent& event) { last = event.kind; });
    EXPECT_FALSE(log->has_news());
    return last;
  };
  EXPECT_EQ(last_kind_after(UnmapLog::capacity), Kind::unmapped);
  EXPECT_EQ(last_kind_after(UnmapLog::capacity + 1), Kind::lost);
  EXPECT_EQ(last_kind_after(0), std::nullopt);
}

void do_nothing() noexcept {}

class Monitor : public testing::Test {
 protected:
  void SetUp() override {
    const Pages trial{1};
    if (!admit(trial.range())) GTEST_SKIP() << "ordinary pages cannot be watched on this kernel";
    start_over();
  }

  void TearDown() override { stop(); }

  void start_over() {
    saw_go({});
    watched->unwatch_all();
    watched->reset_history();
  }

  void stop() {
    start_over();
    if (watched->monitor().is_running()) watched->monitor().stop();
  }

  bool admit(Range range) {
    saw_go({});
    return watched->admit(range, do_nothing);
  }

  State probe(Range range) const { return watched->monitor().userfault().probe(range); }

  // Looks at once, as a cache does.
  bool saw_go(Range range) {
    bool saw = false;
    watched->monitor().log().read([&](const MemoryEvent& event) {
      saw |= event.range.overlaps(range);
      watched->note(event);
    });
    return saw;
  }

  static void touch(Range range) { std::memset(range.data(), 1, range.size()); }

  const size_t page_size = base_page_size();
  const Pages pages{4};
  const std::unique_ptr<WatchedMemory> watched = std::make_unique<WatchedMemory>();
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
  for (size_t round = 0; round < 20; ++round) {
    pages.map_again(0, 4);
    start_over();
    ASSERT_TRUE(admit(page));
    ASSERT_FALSE(saw_go(page));
    changes[round % changes.size()]();
    ASSERT_TRUE(saw_go(page)) << "round " << round;
  }
}

TEST_F(Monitor, SeesTheBreakComeDown) {
  const auto grown = static_cast<intptr_t>(3 * page_size);
  const auto top = reinterpret_cast<uintptr_t>(sbrk(grown)) + page_size;
  const Range page = Range{top, top + 1}.rounded_out(page_size);
  const bool was_admitted = admit(page);
  sbrk(-grown);
  EXPECT_TRUE(was_admitted);
  EXPECT_TRUE(saw_go(page));
}

TEST_F(Monitor, LetsTheKernelWriteToDiscardedPagesButAdmitsThemNoMore) {
  ASSERT_TRUE(admit(pages.range()));
  madvise(pages.range().data(), page_size, MADV_DONTNEED);
  EXPECT_FALSE(admit(pages.range()));
  EXPECT_TRUE(admit(pages.range(1, 3)));
  const fabtests::Channel zeroes{open("/dev/zero", O_RDONLY)};
  EXPECT_EQ(read(zeroes.fd(), pages.range().data(), page_size), static_cast<ssize_t>(page_size));
}

TEST_F(Monitor, WatchesAWholeRunOfMappingsUpToAFile) {
  const fabtests::Channel program{open("/proc/self/exe", O_RDONLY)};
  ASSERT_NE(mmap(pages.range(3, 1).data(), page_size, PROT_READ, MAP_PRIVATE | MAP_FIXED, program.fd(), 0),
            MAP_FAILED);
  mprotect(pages.range(1, 1).data(), page_size, PROT_NONE);
  EXPECT_TRUE(admit(pages.range(2, 1)));
  EXPECT_FALSE(admit(pages.range(2, 2)));
  EXPECT_EQ(pages.with_flag("uw"), "###.");
  start_over();
  EXPECT_EQ(pages.with_flag("uw"), "....");
}

TEST_F(Monitor, AsksAboutEachMappingOfARange) {
  touch(pages.range());
  ASSERT_TRUE(admit(pages.range()));
  EXPECT_EQ(watched->divide(pages.range()).size(), 1U);
  mprotect(pages.range(3, 1).data(), page_size, PROT_READ);
  const WatchedMemory::Pieces pieces = watched->divide(pages.range());
  ASSERT_EQ(pieces.size(), 2U);
  EXPECT_EQ(pieces[1].pages, pages.range(3, 1));
}

TEST_F(Monitor, TheProbeFindsAReplacementThatRaisedNoEvent) {
  touch(pages.range());
  ASSERT_TRUE(admit(pages.range()));
  ASSERT_EQ(probe(pages.range()), State::watched);
  const int segment = shmget(IPC_PRIVATE, page_size, 0600);
  ASSERT_EQ(shmat(segment, pages.range(2, 1).data(), SHM_REMAP), pages.range(2, 1).data());
  shmctl(segment, IPC_RMID, nullptr);
  EXPECT_EQ(probe(pages.range()), State::unwatched);
  EXPECT_TRUE(watched->divide(pages.range()).empty());
}

TEST_F(Monitor, AdmitsPrivateAnonymousMemoryAlone) {
  for (const size_t size : available_page_sizes()) {
    const Pages shared{1, size, MAP_SHARED};
    const Pages own{1, size};
    touch(own.range());
    EXPECT_FALSE(admit(shared.range())) << size;
    ASSERT_EQ(admit(own.range()), size == page_size || kernel_keeps_pinned_pages_mapped()) << size;
    if (size != page_size && !kernel_keeps_pinned_pages_mapped()) continue;
    EXPECT_EQ(probe(own.range()), size == page_size ? State::watched : State::watched_huge_pages);
  }
}

TEST_F(Monitor, KeepsOutOfTheWayOfAnotherUserfaultfd) {
  Userfault other;
  ASSERT_TRUE(other.open());
  EXPECT_FALSE(admit(pages.range()));
  EXPECT_TRUE(other.watch(pages.range()));
}

TEST_F(Monitor, StartsOverWhenAWatchedMappingIsFullOfHoles) {
  const Pages many{20};
  ASSERT_TRUE(admit(many.range()));
  for (size_t page = 1; page < 20; page += 2) many.map_again(page, 1);
  saw_go({});
  EXPECT_TRUE(watched->must_start_over());
}

TEST_F(Monitor, KnowsOfAnUnmapThatHasNotReturned) {
  const Pages other{1};
  touch(pages.range());
  Userfault unread;
  ASSERT_TRUE(unread.open());
  ASSERT_TRUE(unread.watch(pages.range()) && unread.watch(other.range()));
  EXPECT_EQ(unread.probe(pages.range()), State::watched);
  std::thread unmapper{[&] { other.map_again(0, 1); }};
  for (fabtests::Deadline deadline; unread.probe(pages.range()) != State::changing;)
    deadline.pause("the event");
  unread.close();
  unmapper.join();
}

TEST_F(Monitor, ItsThreadsAndFileGoWhenItStops) {
  const auto entries = [](const char* folder) {
    return std::distance(std::filesystem::directory_iterator{folder}, {});
  };
  const auto files = entries("/proc/self/fd");
  const auto threads = entries("/proc/self/task");
  stop();
  EXPECT_EQ(entries("/proc/self/fd"), files - 1);
  for (fabtests::Deadline deadline; entries("/proc/self/task") > threads - 2;)
    deadline.pause("the threads' end");
}

}  // namespace
}  // namespace forkverbs::memory
