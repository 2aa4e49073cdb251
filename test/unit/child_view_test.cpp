// SPDX-License-Identifier: BSD-2-Clause
#include "memory/child_view.hpp"

#include <cstring>

#include "memory/fork_guard.hpp"
#include "memory/queue_memory.hpp"
#include "test/unit/memory_support.hpp"

namespace forkverbs::memory {
namespace {

using fabtests::fill_pattern;
using fabtests::has_pattern;

// Asks the kernel, so that a fault is an answer.
bool is_readable(Range pages) {
  const auto [writer, reader] = fabtests::Channel::make_pair();
  return write(writer.fd(), pages.data(), 1) == 1;
}

// Each test runs with the pages copied by us, and again with their advice lifted for the kernel.
class View : public testing::TestWithParam<size_t> {
 protected:
  void hold(Range bytes) { guards_.push_back(tracker_.acquire(bytes).value()); }

  void expect_child(const std::function<void()>& body, size_t limit = SIZE_MAX) {
    for (const KernelCopies kernel : {KernelCopies::nothing, KernelCopies::ordinary_pages}) {
      expect_child_on(kernel, body, limit);
    }
  }

  void expect_child_on(KernelCopies kernel, const std::function<void()>& body, size_t limit) {
    expect_in_child(body, [&] {
      view.prepare(tracker_, kernel, limit);
      const pid_t pid = fork();
      pid == 0 ? view.finish_in_child() : view.finish_in_parent();
      return pid;
    });
  }

  const size_t page_size = GetParam();
  const Pages pages{6, page_size};
  ChildView view;

 private:
  ForkAdvice advice_;
  IntervalTracker tracker_{advice_};
  std::vector<ForkGuard> guards_;
};
INSTANTIATE_TEST_SUITE_P(Memory, View, testing::ValuesIn(available_page_sizes()), page_size_name);

// The first bytes of each page stand for all of it.
fabtests::Slice sample(const Pages& pages, size_t page) {
  return slice_of(pages.range(page, 1)).part(0, 256);
}

void fill(const Pages& pages, uint64_t seed) {
  for (size_t page = 0; page < 6; ++page) fill_pattern(sample(pages, page), seed + page);
}

std::string pages_with(const Pages& pages, uint64_t seed) {
  std::string picture;
  for (size_t page = 0; page < 6; ++page) {
    picture += !is_readable(pages.range(page, 1))              ? '-'
               : has_pattern(sample(pages, page), seed + page) ? '#'
                                                               : '?';
  }
  return picture;
}

TEST_P(View, ChildHasItsOwnCopyAndParentKeepsTheAdvice) {
  fill(pages, 10);
  hold({pages.range(1, 1).start + 100, pages.range(2, 1).end - 100});
  hold(pages.range(4, 1));
  expect_child([&] {
    EXPECT_EQ(pages_with(pages, 10), "######");
    EXPECT_EQ(pages.with_flag("dc"), "......");
    fill_pattern(sample(pages, 1), 99);
  });
  EXPECT_EQ(view.copied_bytes(), 3 * page_size);
  EXPECT_EQ(pages_with(pages, 10), "######");
  EXPECT_EQ(pages.with_flag("dc"), ".##.#.");
}

TEST_P(View, SharedMemoryStaysSharedWhateverTheLimit) {
  const Pages shared{2, page_size, MAP_SHARED};
  hold(shared.range());
  expect_child([&] { fill_pattern(sample(shared, 1), 7); }, 0);
  EXPECT_TRUE(has_pattern(sample(shared, 1), 7));
  EXPECT_EQ(view.copied_bytes(), 0U);
  EXPECT_EQ(shared.with_flag("dc"), "##");
}

TEST_P(View, PagesWithOtherDataComeFirstPastTheLimit) {
  fill(pages, 20);
  hold(pages.range(0, 2));
  hold({pages.range(2, 1).start + 100, pages.range(5, 1).end - 100});
  expect_child([&] { EXPECT_EQ(pages_with(pages, 20), "#-#--#"); }, 3 * page_size + 100);
  EXPECT_EQ(view.copied_bytes(), 3 * page_size);
  expect_child(
      [&] {
        EXPECT_EQ(pages_with(pages, 20), "--#--#");
        EXPECT_TRUE(is_fully_mapped(pages.range())) << "what is left out keeps its address";
      },
      0);
  EXPECT_EQ(pages.with_flag("dc"), "######");
}

TEST_P(View, ProtectionIsKept) {
  fill(pages, 40);
  hold(pages.range());
  mprotect(pages.range(1, 1).data(), page_size, PROT_READ);
  mprotect(pages.range(2, 1).data(), page_size, PROT_NONE);
  expect_child([&] {
    EXPECT_EQ(pages.with_flag("wr"), "#..###");
    EXPECT_EQ(pages_with(pages, 40), "##-###");
    mprotect(pages.range(2, 1).data(), page_size, PROT_READ);
    EXPECT_EQ(pages_with(pages, 40), "######");
  });
}

TEST_P(View, MemoryThatWentWhileHeldIsNotBroughtBack) {
  hold(pages.range(0, 4));
  pages.map_again(1, 1);
  fill(pages, 50);
  munmap(pages.range(2, 1).data(), page_size);
  expect_child([&] { EXPECT_NE(pages_with(pages, 50)[2], '#'); });
  pages.map_again(2, 1);
  expect_child([&] { EXPECT_EQ(pages_with(pages, 50), "##?###"); });
  EXPECT_EQ(pages.with_flag("dc"), "#..#..");
}

TEST_P(View, TheApplicationsOwnAdviceIsRespected) {
  fill(pages, 60);
  madvise(pages.range(3, 1).data(), page_size, MADV_DONTFORK);
  madvise(pages.range(5, 1).data(), page_size, MADV_DONTFORK);
  hold(pages.range(2, 3));
  expect_child([&] {
    EXPECT_TRUE(has_pattern(sample(pages, 2), 62) && has_pattern(sample(pages, 4), 64));
    EXPECT_FALSE(is_fully_mapped(pages.range(3, 1)) || is_fully_mapped(pages.range(5, 1)));
  });
}

TEST_P(View, ChildFreesAHeapBufferAndItsNeighbours) {
  constexpr size_t size = 10'000;
  std::array<std::vector<char>, 3> buffers;
  for (size_t i = 0; i < buffers.size(); ++i) buffers[i].assign(size, static_cast<char>('a' + i));
  hold(Range::of(buffers[1].data(), size).value());
  const auto check = [&] {
    for (size_t i = 0; i < buffers.size(); ++i) {
      EXPECT_EQ(std::count(buffers[i].begin(), buffers[i].end(), 'a' + i), static_cast<ptrdiff_t>(size));
      buffers[i] = std::vector<char>(3 * size, 'z');
    }
  };
  expect_child_on(KernelCopies::ordinary_pages, check, SIZE_MAX);
}

TEST_P(View, BufferOnTheForkingThreadsStack) {
  std::array<char, 20'000> buffer;
  fill_pattern({buffer.data(), buffer.size()}, 70);
  hold(Range::of(buffer.data(), buffer.size()).value());
  const auto check = [&] { EXPECT_TRUE(has_pattern({buffer.data(), buffer.size()}, 70)); };
  expect_child_on(KernelCopies::ordinary_pages, check, 0);
}

TEST(OwnPages, AChildGetsZeroesAndTheParentKeepsItsData) {
  OwnPages own = OwnPages::map(3 * base_page_size()).value();
  std::memset(own.data(), 1, own.size());
  expect_in_child([&] {
    EXPECT_EQ(std::count(own.data(), own.data() + own.size(), std::byte{0}),
              static_cast<ptrdiff_t>(own.size()));
    const Range range = Range::of(own.data(), own.size()).value();
    own = {};
    EXPECT_FALSE(is_fully_mapped(range));
  });
  EXPECT_EQ(own.data()[own.size() - 1], std::byte{1});
}

TEST(QueueMemory, GivesZeroedAlignedMemoryThatAForkLeavesAlone) {
  QueueMemory memory;
  const std::array<std::pair<size_t, size_t>, 4> requests{{{8, 8}, {8, 8}, {5000, 4096}, {100, 1 << 20}}};
  std::vector<char*> blocks;
  for (int round = 0; round < 40; ++round) {
    for (const auto& [size, alignment] : requests) {
      auto* block = static_cast<char*>(memory.allocate(size, alignment));
      ASSERT_EQ(reinterpret_cast<uintptr_t>(block) % std::max<size_t>(alignment, 64), 0U);
      ASSERT_EQ(std::count(block, block + size, 0), static_cast<ptrdiff_t>(size));
      std::memset(block, 1, size);
      round % 2 == 0 ? memory.release(block) : blocks.push_back(block);
    }
  }
  expect_in_child([&] {
    for (const char* block : blocks) EXPECT_EQ(*block, 0);
  });
}

}  // namespace
}  // namespace forkverbs::memory
