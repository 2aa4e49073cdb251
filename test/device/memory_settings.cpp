// SPDX-License-Identifier: BSD-2-Clause
// Settings and limits. The provider reads them once, so each test runs in a program of its own.
#include <infiniband/verbs.h>
#include <sys/resource.h>

#include <cstring>
#include <list>

#include "test/device/memory_support.hpp"

namespace memory_tests {
namespace {

using namespace fabtests;

// `body` must succeed with these variables, and log a warning that matches.
void expect_run(std::initializer_list<std::pair<const char*, const char*>> variables,
                const std::function<void(const Domain&)>& body, const char* warning = "") {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [&] {
    setenv("FI_LOG_LEVEL", "warn", 1);
    for (const auto& [name, value] : variables) setenv(name, value, 1);
    body(Domain{options_for(FI_EP_MSG)});
    _exit(0);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), warning);
}

int registration_error(const Domain& domain, void* start, size_t size, uint64_t access) {
  try {
    Region{domain, start, size, access}.close();
    return 0;
  } catch (const Failure& failure) {
    return failure.code();
  }
}

size_t pages_cached_of_eight(const Domain& domain) {
  const Mapping memory{16 * page};
  const size_t before = pinned_bytes();
  for (size_t i = 0; i < 8; ++i) use_once(domain, memory.data() + 2 * i * page, page);
  return (pinned_bytes() - before) / page;
}

void expect_cached(const char* name, const char* value, size_t pages) {
  expect_run({{name, value}}, [=](const Domain& domain) {
    require(pages_cached_of_eight(domain) == (kernel_allows_cache() ? pages : 0),
            "the cache kept another number of pages");
  });
}

// Takes all but a few of the mappings that the process may have.
class MappingHog {
 public:
  explicit MappingHog(size_t spare) {
    size_t taken = 0;
    while (mprotect(pages_.data() + (2 * taken + 1) * page, page, PROT_READ) == 0) ++taken;
    mprotect(pages_.data(), spare * page, PROT_READ | PROT_WRITE);
  }

 private:
  Mapping pages_{size_t{1} << 34, MAP_PRIVATE | MAP_NORESERVE};
};

TEST(MemorySettings, CacheCount) {
  expect_cached("FI_MR_CACHE_MAX_COUNT", "3", 3);
}

TEST(MemorySettings, CacheSize) {
  expect_cached("FI_MR_CACHE_MAX_SIZE", "20480", 5);
}

TEST(MemorySettings, CacheOff) {
  expect_cached("FI_MR_CACHE_MONITOR", "disabled", 0);
}

TEST(MemorySettings, AnUnknownForkModeIsNamedWithTheKnownOnes) {
  expect_run({{"FI_FORKVERBS_FORK_MODE", "always"}}, pages_cached_of_eight, "always.*auto, madvise or none");
}

TEST(MemorySettings, AnOrdinaryUserHasACacheThatGivesWayToTheLockedMemoryLimit) {
  const auto body = [](const Domain& domain) {
    const rlimit limit{2 * mebibyte, 2 * mebibyte};
    check_errno(setrlimit(RLIMIT_MEMLOCK, &limit), "setrlimit");
    // The kernel refuses commands on a device that was opened with other credentials.
    check_errno(setuid(1000), "setuid");
    const Domain first{options_for(domain.type())};
    const Domain second{options_for(domain.type())};
    const Mapping memory{6 * mebibyte};
    const size_t part = 3 * mebibyte / 2;
    use_once(first, memory.data(), part);
    require((pinned_bytes() >= part) == kernel_allows_cache(), "the cache is not as it is for root");
    use_once(first, memory.data() + part, part);
    use_once(second, memory.data() + 2 * part, part);
    require(registration_error(first, memory.data(), part, any_access) == 0, "idle entries were not evicted");
    require(registration_error(first, memory.data(), 3 * mebibyte, local_access) == FI_ENOMEM,
            "past the limit");
  };
  expect_run({}, body, "cannot register 3145728 bytes.*ulimit -l. from 2048 KiB");
}

TEST(MemorySettings, RunningOutOfMappingsIsNamedAndLosesNothing) {
  const auto body = [](const Domain& domain) {
    constexpr size_t count = 40;
    const Mapping memory{2 * count * page};
    fill_pattern(memory.slice(), 1);
    std::list<Region> regions;
    {
      const MappingHog hog{count};
      int error = 0;
      for (size_t i = 0; i < count && error == 0; ++i) {
        char* start = memory.data() + (2 * i + 1) * page;
        error = registration_error(domain, start, page, any_access);
        if (error == 0) regions.emplace_back(domain, start, page, any_access);
      }
      require(error == FI_ENOMEM && !regions.empty(), "the mappings did not run out as planned");
    }
    require(run_in_child([&] { check_pattern(memory.slice(), 1, "in the child"); }).ok(), "the child's view");
  };
  expect_run({{"FI_FORKVERBS_FORK_MODE", "madvise"}}, body, "raise vm.max_map_count");
}

TEST(MemorySettings, PastTheCopyLimitAChildKeepsTheNeighboursAndTheLogSaysSo) {
  const auto body = [](const Domain& domain) {
    const Mapping memory{mebibyte};
    std::memset(memory.data(), 'x', memory.size());
    const Region region{domain, memory.data() + 100, memory.size() - 200};
    const auto reads = [&](size_t offset) {
      return run_in_child([&] {
               signal(SIGSEGV, SIG_DFL);
               require(memory.data()[offset] == 'x', "wrong data");
             })
          .ok();
    };
    require(reads(0) && reads(memory.size() - 1) && reads(10 * page), "the child lacks what fits");
    require(!reads(100 * page), "the limit was ignored");
  };
  expect_run({{"FI_FORKVERBS_FORK_MODE", "madvise"}, {"FI_FORKVERBS_FORK_COPY_LIMIT", "64K"}}, body,
             "983040 bytes.*left out.*FI_FORKVERBS_FORK_COPY_LIMIT from 65536 to 1048576");
}

void fork_with_libibverbs_tracking(const Domain& domain) {
  const Mapping ordinary{4 * page};
  const Mapping huge{4 * mebibyte, MAP_PRIVATE | MAP_HUGETLB};
  const Slice slices[] = {ordinary.slice(), huge.slice().part(2 * mebibyte - 2 * page, 4 * page)};
  const auto register_and_fork = [&](const Domain& owner, const std::function<void()>& then) {
    std::list<Region> regions;
    for (const Slice& slice : slices) {
      fill_pattern(slice, 2);
      regions.emplace_back(owner, slice.part(100, 0).data, 3 * page, any_access);
    }
    Child{[&](const Channel&) {
      for (const Slice& slice : slices) check_pattern(slice, 2, "in the child");
      then();
    }}.join();
  };
  // libibverbs' counts reach the child, although its registrations do not.
  register_and_fork(domain, [&] {
    register_and_fork(Domain{options_for(FI_EP_MSG)}, [] {});
    Child{[&](const Channel&) { check_pattern(slices[0], 2, "after the child closed its region"); }}.join();
  });
}

TEST(MemorySettings, LibibverbsTrackingFromTheStart) {
  expect_run({{"RDMAV_FORK_SAFE", "1"}}, fork_with_libibverbs_tracking);
}

TEST(MemorySettings, LibibverbsTrackingAfterTheDomainIsOpen) {
  expect_run({}, [](const Domain& domain) {
    check(-ibv_fork_init(), "ibv_fork_init");
    fork_with_libibverbs_tracking(domain);
  });
}

}  // namespace
}  // namespace memory_tests
