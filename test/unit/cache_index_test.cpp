// SPDX-License-Identifier: BSD-2-Clause
#include "memory/cache_index.hpp"

#include <gtest/gtest.h>

#include <list>
#include <random>

namespace forkverbs::memory {
namespace {

constexpr std::array<int, 3> rights{0, IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_READ};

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
    ASSERT_EQ(index_.count(), model_.size());
    ASSERT_EQ(index_.bytes(), model_bytes());
    for (const Known& lease : leases_) ASSERT_EQ(lease.entry->bytes, lease.bytes);
  }

  int hits = 0;

 private:
  static constexpr size_t max_count = 10;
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
    const bool remote = access == IBV_ACCESS_REMOTE_READ;
    const auto serves = [&](const Known& known) {
      return known.access == access && (remote ? known.bytes == bytes : known.bytes.contains(bytes));
    };
    CacheEntry* entry = index_.find(bytes, access);
    ASSERT_EQ(entry != nullptr, std::ranges::any_of(model_, serves));
    if (entry != nullptr) {
      ASSERT_TRUE(std::ranges::any_of(
          model_, [&](const Known& known) { return known.entry == entry && serves(known); }));
      index_.hold(*entry);
      ++hits;
    } else {
      entry = index_.create(bytes, access);
      const bool fits = make_room(bytes.size());
      ASSERT_EQ(index_.make_room(bytes.size()), fits);
      if (fits) {
        index_.insert(*entry);
        model_.remove_if([&](const Known& known) {
          return !remote && known.access == access && bytes.contains(known.bytes);
        });
        model_.push_back({entry, bytes, access});
      }
    }
    leases_.push_back({entry, entry->bytes, access});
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
    index_.release(*entry);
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

TEST(CacheIndex, EvictsNothingForAnEntryThatCouldNeverFit) {
  CacheIndex index{4, 100};
  CacheEntry* entry = index.create({0, 10}, 0);
  index.insert(*entry);
  index.release(*entry);
  EXPECT_FALSE(index.make_room(101));
  EXPECT_EQ(index.count(), 1U);
}

}  // namespace
}  // namespace forkverbs::memory
