// SPDX-License-Identifier: BSD-2-Clause
#include "memory/cache_index.hpp"

#include <gtest/gtest.h>

#include <list>
#include <random>

namespace forkverbs::memory {
namespace {

constexpr std::array<int, 2> rights{0, IBV_ACCESS_LOCAL_WRITE};

// Does the same to an index and to a plain list, which is in order of last release.
class IndexTrial {
 public:
  explicit IndexTrial(unsigned seed) : random_{seed} {}

  void step() {
    const size_t choice = below(20);
    if (choice < 9) {
      acquire(pick(), rights[below(rights.size())]);
    } else if (choice < 19) {
      if (!leases_.empty()) release(below(leases_.size()));
    } else {
      const Range gone = pick();
      index_.retire_overlapping(gone);
      model_.remove_if([&](const Known& known) { return known.bytes.overlaps(gone); });
    }
    while (index_.has_retired()) index_.take_retired();
    ASSERT_EQ(index_.count(), model_.size());
    ASSERT_EQ(index_.bytes(), model_bytes());
    for (const Known& lease : leases_) ASSERT_EQ(lease.entry->pages, lease.bytes);
  }

  int hits = 0;

 private:
  static constexpr size_t max_count = 8;
  static constexpr size_t max_bytes = 36;
  struct Known {
    CacheEntry* entry;
    Range bytes;
    int access;
  };

  size_t below(size_t limit) { return random_() % limit; }

  Range pick() {
    const uintptr_t start = below(12);
    return {start, start + 1 + below(6)};
  }

  size_t model_bytes() const {
    size_t total = 0;
    for (const Known& known : model_) total += known.bytes.size();
    return total;
  }

  bool is_idle(const Known& known) const {
    return std::ranges::none_of(leases_, [&](const Known& lease) { return lease.entry == known.entry; });
  }

  void acquire(Range bytes, int access) {
    const size_t max_size = below(2) == 0 ? SIZE_MAX : 2 * bytes.size();
    const auto serves = [&](const Known& known) {
      return known.access == access && known.bytes.contains(bytes) && known.bytes.size() <= max_size;
    };
    CacheEntry* entry = index_.find(bytes, access, max_size);
    ASSERT_EQ(entry != nullptr, std::ranges::any_of(model_, serves));
    if (entry != nullptr) {
      ASSERT_TRUE(std::ranges::any_of(
          model_, [&](const Known& known) { return known.entry == entry && serves(known); }));
      index_.hold(*entry);
      ++hits;
    } else {
      entry = index_.create(bytes, access);
      const bool fits = make_room(bytes.size());
      ASSERT_EQ(index_.insert(*entry), fits);
      if (fits) {
        ASSERT_EQ(index_.find(bytes, access, max_size), nullptr) << "it is not pinned yet";
        entry->pieces = {{bytes, Userfault::State::watched}};
        index_.retire_inside(*entry);
        model_.remove_if(
            [&](const Known& known) { return known.access == access && bytes.contains(known.bytes); });
        model_.push_back({entry, bytes, access});
      }
    }
    leases_.push_back({entry, entry->pages, access});
  }

  bool make_room(size_t bytes) {
    while (model_.size() >= max_count || model_bytes() + bytes > max_bytes) {
      const auto oldest = std::ranges::find_if(model_, [this](const Known& known) { return is_idle(known); });
      if (oldest == model_.end()) return false;
      model_.erase(oldest);
    }
    return true;
  }

  void release(size_t which) {
    CacheEntry* entry = leases_[which].entry;
    leases_.erase(leases_.begin() + static_cast<ptrdiff_t>(which));
    if (!index_.release(*entry)) index_.destroy(*entry);
    const auto known = std::ranges::find(model_, entry, &Known::entry);
    if (known != model_.end()) model_.splice(model_.end(), model_, known);
  }

  std::mt19937 random_;
  CacheIndex index_{max_count, max_bytes};
  std::list<Known> model_;
  std::vector<Known> leases_;
};

TEST(CacheIndex, AgreesWithAList) {
  for (unsigned seed = 1; seed <= 20; ++seed) {
    IndexTrial trial{seed};
    for (int step = 0; step < 1000; ++step) {
      trial.step();
      ASSERT_FALSE(HasFailure()) << "seed " << seed << ", step " << step;
    }
    EXPECT_GT(trial.hits, 20);
  }
}

void add_idle(CacheIndex& index, Range pages, Userfault::State state = Userfault::State::watched) {
  CacheEntry* entry = index.create(pages, 0);
  ASSERT_TRUE(index.insert(*entry));
  entry->pieces = {{pages, state}};
  ASSERT_TRUE(index.release(*entry));
}

TEST(CacheIndex, EvictsNothingForAnEntryThatCouldNeverFit) {
  CacheIndex index{4, 100};
  add_idle(index, {0, 10});
  EXPECT_FALSE(index.insert(*index.create({0, 101}, 0)));
  EXPECT_EQ(index.count(), 1U);
}

TEST(CacheIndex, RetiresEveryIdleEntryOnRequest) {
  CacheIndex index{8, 1000};
  add_idle(index, {0, 10});
  add_idle(index, {200, 201}, Userfault::State::watched_huge_pages);
  index.retire_idle();
  EXPECT_EQ(index.count(), 0U);
}

}  // namespace
}  // namespace forkverbs::memory
