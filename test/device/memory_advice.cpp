// SPDX-License-Identifier: BSD-2-Clause
// What MADV_DONTFORK leaves behind, and what becomes of advice that others gave.
#include <infiniband/verbs.h>

#include <list>
#include <optional>

#include "test/device/memory_support.hpp"

namespace memory_tests {
namespace {

using namespace fabtests;

constexpr size_t huge_page = 2 * mebibyte;

// The environment of a run, as in "NAME=value".
using Variables = std::vector<std::string>;
constexpr const char* advising = "FI_FORKVERBS_FORK_MODE=madvise";
constexpr const char* fork_safe = "RDMAV_FORK_SAFE=1";
constexpr const char* huge_pages_safe = "RDMAV_HUGEPAGES_SAFE=1";

// libibverbs and the provider read their variables once, so each run is a program of its own.
void expect_success(const std::vector<Variables>& runs, void (*body)(const Domain&)) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  for (const Variables& variables : runs) {
    const auto run = [&] {
      for (const std::string& variable : variables) putenv(const_cast<char*>(variable.c_str()));
      try {
        body(Domain{options_for(FI_EP_MSG)});
      } catch (const Failure& failure) {
        std::fputs(failure.what(), stderr);
        _exit(1);
      }
      _exit(0);
    };
    EXPECT_EXIT(run(), testing::ExitedWithCode(0), "") << testing::PrintToString(variables);
  }
}

// Four pages of one size, with a pattern at the start of each.
class FourPages : public Mapping {
 public:
  explicit FourPages(size_t page_size, int sharing = MAP_PRIVATE)
      : Mapping{4 * page_size, sharing | (page_size == page ? 0 : MAP_HUGETLB)}, page_size_{page_size} {
    for (size_t index = 0; index < 4; ++index) fill_pattern({at(index), 256}, index);
  }

  char* at(size_t index) const { return data() + index * page_size_; }

  // One character for each page: '#' if it has MADV_DONTFORK, else '.'.
  void expect_advice(const std::string& expected, const std::string& when) const {
    std::string found = "....";
    std::ifstream smaps{"/proc/self/smaps"};
    char* start = nullptr;
    char* end = nullptr;
    for (std::string line; std::getline(smaps, line) && start < at(4);) {
      if (std::isupper(line[0]) == 0) std::sscanf(line.c_str(), "%p-%p", (void**)&start, (void**)&end);
      if (!line.starts_with("VmFlags:") || line.find(" dc") == std::string::npos) continue;
      for (size_t index = 0; index < 4; ++index)
        found[index] = start <= at(index) && at(index) < end ? '#' : found[index];
    }
    if (found != expected) fail(when + ", pages of " + std::to_string(page_size_) + " have " + found);
  }

  void expect_all_in_child() const {
    Child{[&](const Channel&) {
      for (size_t index = 0; index < 4; ++index) check_pattern({at(index), 256}, index, "in the child");
    }}.join();
  }

 private:
  size_t page_size_;
};

void register_over_the_programs_advice(const Domain& domain) {
  for (const size_t size : {page, huge_page}) {
    for (const std::string advice : {"####", ".#..", "#..#"}) {
      const FourPages pages{size};
      for (size_t index = 0; index < 4; ++index) {
        if (advice[index] == '#') check_errno(madvise(pages.at(index), size, MADV_DONTFORK), "madvise");
      }
      {
        const Region part{domain, pages.at(1) + 100, 100, any_access};
        const Region most{domain, pages.at(1) - 100, 2 * size + 200, any_access};
      }
      pages.expect_advice(advice, "after closing over " + advice);
    }
  }
}

TEST(MemoryAdvice, TheProgramsOwnStaysOn) {
  expect_success({{advising}, {fork_safe}}, register_over_the_programs_advice);
}

// Linux 7.3 refuses MADV_DOFORK on huge pages, so another library's advice on one never comes off.
bool huge_pages_keep_advice() {
  const Mapping trial{huge_page, MAP_PRIVATE | MAP_HUGETLB};
  return madvise(trial.data(), huge_page, MADV_DOFORK) != 0;
}

std::vector<size_t> page_sizes_that_lose_advice() {
  if (huge_pages_keep_advice()) return {page};
  return {page, huge_page};
}

void register_huge_pages_and_fork(const Domain& domain, const FourPages& pages) {
  {
    const Region part{domain, pages.at(1) + 100, 100, any_access};
    const Region whole{domain, pages.at(1), 2 * huge_page, any_access};
    pages.expect_all_in_child();
  }
  pages.expect_advice("....", "with no registration");
  pages.expect_all_in_child();
}

TEST(MemoryAdvice, HugePagesReachChildrenDuringAndAfterARegistration) {
  expect_success({{advising}, {fork_safe}, {advising, fork_safe}, {fork_safe, huge_pages_safe}},
                 [](const Domain& domain) {
                   for (const int sharing : {MAP_PRIVATE, MAP_SHARED})
                     register_huge_pages_and_fork(domain, FourPages{huge_page, sharing});
                 });
}

// libibverbs in the child still counts the parent's registration of that address.
TEST(MemoryAdvice, AChildMapsHugePagesWhereItsParentHasARegion) {
  expect_success({{fork_safe}, {advising, fork_safe}}, [](const Domain& domain) {
    const FourPages pages{huge_page};
    const auto map_again = [&](int flags) {
      flags |= MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
      require(mmap(pages.data(), pages.size(), PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED, "mmap");
      for (size_t index = 0; index < 4; ++index) fill_pattern({pages.at(index), 256}, index);
    };
    map_again(0);
    const Region parents{domain, pages.at(1), page, any_access};
    Child{[&](const Channel&) {
      map_again(MAP_HUGETLB);
      register_huge_pages_and_fork(Domain{options_for(FI_EP_MSG)}, pages);
    }}.join();
  });
}

// Another user of verbs in the same process.
class OtherLibrary {
 public:
  using Registration = std::unique_ptr<ibv_mr, decltype(&ibv_dereg_mr)>;

  OtherLibrary() {
    ibv_device** devices = ibv_get_device_list(nullptr);
    require(devices != nullptr && *devices != nullptr, "no device");
    context_.reset(ibv_open_device(*devices));
    ibv_free_device_list(devices);
    require(context_ != nullptr, "ibv_open_device");
    pd_.reset(ibv_alloc_pd(context_.get()));
    require(pd_ != nullptr, "ibv_alloc_pd");
  }

  Registration pin(void* start, size_t size) const {
    Registration made{ibv_reg_mr(pd_.get(), start, size, int{IBV_ACCESS_LOCAL_WRITE}), ibv_dereg_mr};
    require(made != nullptr, "ibv_reg_mr");
    return made;
  }

 private:
  std::unique_ptr<ibv_context, decltype(&ibv_close_device)> context_{nullptr, ibv_close_device};
  std::unique_ptr<ibv_pd, decltype(&ibv_dealloc_pd)> pd_{nullptr, ibv_dealloc_pd};
};

void share_a_page(const Domain& domain, size_t size, bool ours_first, bool ours_ends_first) {
  const OtherLibrary other;
  const FourPages pages{size};
  std::optional<Region> ours;
  if (ours_first) ours.emplace(domain, pages.at(1) - 100, 200, any_access);
  auto theirs = other.pin(pages.at(1), size);
  if (!ours_first) ours.emplace(domain, pages.at(1) - 100, 200, any_access);
  if (ours_ends_first) {
    ours.reset();
    pages.expect_advice(".#..", ours_first ? "with the later registration" : "with the earlier registration");
  }
  theirs.reset();
  pages.expect_all_in_child();
  ours.reset();
  pages.expect_advice("....", "with no registration");
}

void share_pages_in_every_order(const Domain& domain) {
  for (const size_t size : page_sizes_that_lose_advice()) {
    for (const int order : {0, 1, 2, 3}) share_a_page(domain, size, (order & 1) != 0, (order & 2) != 0);
  }
}

TEST(MemoryAdvice, AnotherLibrarysLastsAsLongAsItsRegistration) {
  expect_success({{advising, fork_safe}, {advising, fork_safe, huge_pages_safe}}, share_pages_in_every_order);
}

// A kernel that copies needs no advice, but an earlier one is still not ours to remove, or to prolong.
TEST(MemoryAdvice, AnotherLibrarysEarlierOneStaysOnEveryKernel) {
  expect_success({{fork_safe}}, [](const Domain& domain) {
    for (const size_t size : page_sizes_that_lose_advice()) {
      for (const bool ours_ends_first : {false, true}) share_a_page(domain, size, false, ours_ends_first);
    }
    const OtherLibrary other;
    const FourPages pages{page};
    auto theirs = other.pin(pages.at(1), page);
    use_once(domain, pages.at(1), page);
    theirs.reset();
    pages.expect_advice("....", "after a registration that could have been cached");
  });
}

TEST(MemoryAdvice, AChildTellsItsParentsCountsFromAnotherLibrarys) {
  expect_success({{advising, fork_safe}}, [](const Domain& domain) {
    const FourPages pages{page};
    const Region parents{domain, pages.at(1), page, any_access};
    Child{[&](const Channel&) {
      const Domain own{options_for(FI_EP_MSG)};
      Region{own, pages.at(0), 3 * page, any_access}.close();
      pages.expect_advice("....", "after the child closed its region");
      share_pages_in_every_order(own);
    }}.join();
  });
}

// libibverbs can register part of a huge page only because we have advised it, and cannot unmark that part.
TEST(MemoryAdvice, AHugePageThatAnotherLibraryHadPartOfComesBackToChildren) {
  if (huge_pages_keep_advice()) GTEST_SKIP() << "on this kernel, the provider never advises a huge page";
  expect_success({{advising, fork_safe}}, [](const Domain& domain) {
    const OtherLibrary other;
    const FourPages pages{huge_page};
    Region ours{domain, pages.at(1), page, any_access};
    auto theirs = other.pin(pages.at(1) + 2 * page, page);
    ours.close();
    Child{[](const Channel&) {}}.join();
    pages.expect_advice(".#..", "with their registration");
    theirs.reset();
    pages.expect_all_in_child();
  });
}

size_t mappings_in(const Mapping& pool) {
  std::ifstream maps{"/proc/self/maps"};
  const auto start = reinterpret_cast<uintptr_t>(pool.data());
  size_t count = 0;
  for (std::string line; std::getline(maps, line);)
    count += std::stoul(line, nullptr, 16) - start < pool.size() ? 1 : 0;
  return count;
}

TEST(MemoryAdvice, ScatteredRegionsLeaveAnUntouchedPoolInOnePiece) {
  expect_success({{advising}, {fork_safe}}, [](const Domain& domain) {
    constexpr size_t slots = 100;
    const Mapping pool{4 * slots * page, MAP_PRIVATE | MAP_NORESERVE};
    const size_t before = mappings_in(pool);
    std::list<Region> regions;
    for (size_t slot = 0; slot < slots; ++slot) {
      regions.emplace_back(domain, pool.data() + (4 * slot + 1) * page, 2 * page, any_access);
    }
    regions.clear();
    require(mappings_in(pool) == before, "the pool is still in pieces");
    require(mremap(pool.data(), pool.size(), 2 * pool.size(), MREMAP_MAYMOVE) != MAP_FAILED, "mremap");
  });
}

TEST(MemoryAdvice, AChildSeesMoreThanAGibibyte) {
  const char* full = getenv("FORKVERBS_TEST_FULL");
  if (full == nullptr || *full != '1') GTEST_SKIP() << "it takes 2.2 GiB; set FORKVERBS_TEST_FULL=1";
  expect_success({{advising}}, [](const Domain& domain) {
    constexpr size_t part = 100 * mebibyte;
    const Mapping memory{11 * part};
    std::list<Region> regions;
    for (size_t start = 0; start < memory.size(); start += part) {
      fill_pattern(regions.emplace_back(domain, memory.data() + start, part).slice(part - page, page), 3);
    }
    Child{[&](const Channel&) {
      for (const Region& region : regions) check_pattern(region.slice(part - page, page), 3, "in the child");
    }}.join();
  });
}

}  // namespace
}  // namespace memory_tests
