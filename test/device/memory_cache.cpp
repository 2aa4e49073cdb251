// SPDX-License-Identifier: BSD-2-Clause
// The registration cache, as an application meets it: through fi_mr_reg on MSG, and unasked on RDM.
#include <fcntl.h>
#include <rdma/fi_ext_forkverbs.h>

#include <future>
#include <thread>

#include "fabtests/common/deadline.hpp"
#include "test/device/memory_support.hpp"

namespace memory_tests {
namespace {

using namespace fabtests;

// Above every size that RDM copies.
constexpr size_t size = 20 * page;

void map_at(void* start, size_t length = size) {
  require(
      mmap(start, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == start,
      "mmap");
}

uint64_t cache_hits(const Domain& domain) {
  fi_forkverbs_ops* ops = nullptr;
  check(fi_open_ops(&domain.get()->fid, FI_FORKVERBS_OPS, 0, reinterpret_cast<void**>(&ops), nullptr),
        "fi_open_ops");
  fi_forkverbs_status status{.size = sizeof status};
  check(ops->query(&status), "query");
  return status.cache_hits;
}

class Cache : public testing::TestWithParam<fi_ep_type> {
 protected:
  // Sends from the memory and receives into it. With stale pages, one of the two has the wrong data.
  void use(void* start, size_t length = size) {
    const Slice theirs = other_.slice(0, length);
    std::optional<Region> region;
    if (GetParam() == FI_EP_MSG) region.emplace(domain, start, length);
    const Slice ours = region ? region->slice() : Slice{start, length};
    for (const auto& [from, to] : {std::pair{ours, theirs}, std::pair{theirs, ours}}) {
      fill_pattern(from, ++seed_);
      Operation receive;
      pair.server().post_receive(receive, to);
      pair.client().send(from);
      pair.server().complete(receive, "the receive");
      check_pattern(to, seed_, to.data == start ? "received" : "sent");
    }
  }

  void use_around(void* start, const std::function<void()>& change) {
    use(start);
    change();
    use(start);
  }

  Domain domain{options_for(GetParam())};
  Pair pair{domain};
  const Mapping memory{size};

 private:
  Buffer other_{domain, size};
  uint64_t seed_ = 0;
};
INSTANTIATE_TEST_SUITE_P(Memory, Cache, testing::Values(FI_EP_MSG, FI_EP_RDM),
                         [](const auto& type) { return type_name(type.param); });

TEST_P(Cache, KeepsARegistrationUntilItsMemoryGoes) {
  use(memory.data());
  const size_t pinned = pinned_bytes();
  const uint64_t hits = cache_hits(domain);
  use(memory.data());
  EXPECT_EQ(pinned_bytes(), pinned);
  ASSERT_EQ(cache_hits(domain) > hits, kernel_allows_cache());
  if (!kernel_allows_cache()) return;
  map_at(memory.data());
  for (const Deadline deadline; pinned_bytes() + size > pinned; usleep(1000))
    ASSERT_FALSE(deadline.expired());
}

TEST_P(Cache, IsNotStaleAfterTheMappingChanges) {
  char* const start = memory.data();
  char* const middle = start + 5 * page;
  const Mapping elsewhere{size};
  const auto move = [](void* from, void* to) {
    require(mremap(from, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, to) == to, "mremap");
    map_at(from);
  };
  const std::pair<const char*, std::function<void()>> changes[] = {
      {"munmap",
       [&] {
         munmap(start, size);
         map_at(start);
       }},
      {"mmap over one page", [&] { map_at(middle, page); }},
      {"MADV_DONTNEED", [&] { madvise(middle, page, MADV_DONTNEED); }},
      {"mremap onto it", [&] { move(elsewhere.data(), start); }},
      {"mremap away", [&] { move(start, elsewhere.data()); }}};
  for (const auto& [name, change] : changes) EXPECT_NO_THROW(use_around(start, change)) << name;
}

TEST_P(Cache, IsNotStaleAfterTheBreakComesDown) {
  // Uses everything once, so that malloc has no need to move the break meanwhile.
  use(memory.data());
  char* const start = static_cast<char*>(sbrk(size));
  use_around(start, [&] {
    ASSERT_EQ(sbrk(0), start + size);
    brk(start);
    brk(start + size);
  });
}

TEST_P(Cache, IsNotStaleAfterMoreUnmapsThanItCanList) {
  constexpr size_t many = 1500;
  const Mapping crowd{many * page};
  use_once(domain, crowd.data(), crowd.size());
  use_around(memory.data(), [&] {
    map_at(memory.data());
    for (size_t i = 0; i < many; ++i) madvise(crowd.data() + i * page, page, MADV_DONTNEED);
  });
}

TEST_P(Cache, IsNotStaleAfterAFork) {
  const Mapping huge{2 * mebibyte, MAP_PRIVATE | MAP_HUGETLB};
  for (char* start : {memory.data(), huge.data() + 100}) {
    use(start);
    fill_pattern({start, size}, 1000);
    Child child{[&](const Channel& parent) {
      parent.await();
      check_pattern({start, size}, 1000, "the child's copy");
    }};
    use(start);
    child.channel().notify();
    child.join();
  }
}

TEST_P(Cache, AChildSeesABufferThatReallocMoved) {
  use(memory.data());
  const Mapping larger{2 * size};
  ASSERT_NE(mremap(memory.data(), size, 2 * size, MREMAP_MAYMOVE | MREMAP_FIXED, larger.data()), MAP_FAILED);
  map_at(memory.data());
  fill_pattern(larger.slice(), 5);
  EXPECT_EQ(run_in_child([&] { check_pattern(larger.slice(), 5, "moved"); }).describe(), "ok");
}

TEST_P(Cache, AChildSeesTheGapsInAMovedBufferThatWasUsedAgain) {
  use(memory.data());
  const Mapping moved{size};
  ASSERT_NE(mremap(memory.data(), size, size, MREMAP_MAYMOVE | MREMAP_FIXED, moved.data()), MAP_FAILED);
  map_at(memory.data());
  use_once(domain, moved.data(), page);
  use_once(domain, moved.data() + 2 * page, page);
  fill_pattern(moved.slice(), 5);
  EXPECT_EQ(run_in_child([&] { check_pattern(moved.slice(), 5, "moved"); }).describe(), "ok");
}

// The kernel would need a free huge page for each pinned one, and a guest has 64 in all.
TEST_P(Cache, IdleHugePagesDoNotFailAFork) {
  const Mapping huge{80 * mebibyte, MAP_PRIVATE | MAP_HUGETLB};
  use_once(domain, huge.data(), huge.size());
  EXPECT_EQ(run_in_child([] {}).describe(), "ok");
}

TEST_P(Cache, AChildSeesHeapAndStackBuffersThatWereSent) {
  std::vector<char> heap(size + 200);
  std::array<char, size + 200> stack;
  for (char* start : {heap.data(), stack.data()}) {
    use(start + 100);
    const Slice all{start, size + 200};
    fill_pattern(all, 6);
    EXPECT_EQ(run_in_child([&] { check_pattern(all, 6, "with its neighbours"); }).describe(), "ok");
  }
}

TEST_P(Cache, IsNotStaleWhenAnotherThreadUnmaps) {
  use(memory.data());
  std::thread{[&] { map_at(memory.data()); }}.join();
  use(memory.data());
  std::thread{[&] { EXPECT_NO_THROW(use(memory.data())); }}.join();
}

// One thread is given an address while another is still inside munmap for it, and a third just leaving.
TEST(SharedCache, IsNotStaleWhenThreadsTradeAddresses) {
  const Domain domain{options_for(FI_EP_MSG)};
  const uint64_t before = cache_hits(domain);
  const auto register_new_memory = [&] {
    for (int i = 0; i < 300; ++i) {
      const Mapping fresh{page};
      use_once(domain, fresh.data(), page);
    }
  };
  std::array<std::jthread, 8> threads;
  for (std::jthread& thread : threads) thread = std::jthread{register_new_memory};
  for (std::jthread& thread : threads) thread.join();
  EXPECT_EQ(cache_hits(domain), before);
}

TEST(SharedCache, ServesWhicheverThreadPosts) {
  const Domain domain{options_for(FI_EP_RDM)};
  Pair pair{domain};
  const Mapping from{size};
  const Mapping into{size};
  const auto hits_of_a_transfer = [&](std::launch poster) {
    const uint64_t before = cache_hits(domain);
    Operation receive;
    std::async(poster, [&] { pair.server().post_receive(receive, into.slice()); }).get();
    pair.client().send(from.slice());
    pair.server().complete(receive, "the receive");
    return cache_hits(domain) - before;
  };
  EXPECT_EQ(hits_of_a_transfer(std::launch::deferred), 0U);
  const uint64_t both_ends = kernel_allows_cache() ? 2 : 0;
  EXPECT_EQ(hits_of_a_transfer(std::launch::deferred), both_ends);
  EXPECT_EQ(hits_of_a_transfer(std::launch::async), both_ends);
}

TEST_P(Cache, DoesNotKeepWhatItCannotWatch) {
  const Channel program{open("/proc/self/exe", O_RDONLY)};
  ASSERT_NE(mmap(memory.data(), size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, program.fd(), 0),
            MAP_FAILED);
  use_around(memory.data(), [&] { madvise(memory.data(), size, MADV_DONTNEED); });
}

TEST_P(Cache, AClosedRemoteKeyStopsWorkingAtOnce) {
  use(memory.data());
  const Buffer source{domain, page};
  Region target{domain, memory.data(), size, any_access};
  const RemoteSlice remote = target.remote();
  pair.client().read(source.slice(), remote);
  target.close();
  fill_pattern(memory.slice(), 7);
  fill_pattern(source.slice(), 8);
  EXPECT_THROW(pair.client().read(source.slice(), remote), Failure);
  EXPECT_TRUE(has_pattern(source.slice(), 8));
}

TEST_P(Cache, RefusesBadRangesAndStaysUsable) {
  munmap(memory.data() + page, page);
  for (const size_t length : {3 * page, size_t{1} << 46, SIZE_MAX}) {
    EXPECT_THROW(use_once(domain, memory.data(), length), Failure) << length;
  }
  map_at(memory.data() + page, page);
  use(memory.data());
  EXPECT_EQ(run_in_child([&] { fill_pattern(memory.slice(), 9); }).describe(), "ok");
}

}  // namespace
}  // namespace memory_tests
