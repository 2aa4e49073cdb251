// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <algorithm>

#include "base/ring.hpp"
#include "rdm/match_index.hpp"

// The two queues of tag matching. A match costs one probe for each mask in use, however long the queues are,
// and always finds the oldest entry. Neither queue owns its entries.
namespace forkverbs::rdm {

// Receives that wait for a message.
class PostedQueue {
 public:
  struct Entry : MatchIndex::Node {
    Pattern pattern;
    uint64_t sequence;
  };

  size_t size() const noexcept { return size_; }

  // Whether push_fast() will do for a receive with this mask.
  bool is_plain(const Mask& mask) const noexcept { return mask == main_mask_ && index_.has_room(size_ + 1); }
  [[gnu::always_inline]] void push_fast(Entry& entry, const Pattern& pattern) noexcept {
    entry.pattern = pattern;
    entry.sequence = next_sequence_++;
    ++size_;
    index_.insert(entry, pattern.hash());
  }

  // False if memory has run out.
  [[nodiscard]] bool push(Entry& entry) noexcept {
    const Mask& mask = entry.pattern.mask;
    if (size_ == 0) main_mask_ = mask;
    if (mask != main_mask_) {
      MaskUse* use = use_of(mask);
      if (use == nullptr) use = start_using(mask);
      if (use == nullptr) return false;
      ++use->entries;
      ++other_entries_;
    }
    entry.sequence = next_sequence_++;
    index_.insert(entry, entry.pattern.hash(), ++size_);
    return true;
  }

  [[gnu::always_inline]] Entry* find(const Label& message) noexcept {
    Entry* oldest = probe(main_mask_, message);
    if (other_entries_ != 0) [[unlikely]]
      return find_among_others(message, oldest);
    return oldest;
  }

  [[gnu::always_inline]] void remove(Entry& entry) noexcept {
    entry.unlink();
    discount(entry);
  }

  // In place of remove(), for an entry that is about to be destroyed, which unlinks it.
  [[gnu::always_inline]] void discount(const Entry& entry) noexcept {
    --size_;
    if (other_entries_ != 0) [[unlikely]]
      forget_mask(entry.pattern.mask);
  }

  // In no particular order. `visit` may remove the entry that it is given.
  template <class Visit>
  void for_each(Visit visit) noexcept {
    for (auto& bucket : index_.buckets()) {
      for (auto next = bucket.begin(); next != bucket.end();) visit(static_cast<Entry&>(*next++));
    }
  }

 private:
  struct MaskUse {
    Mask mask;
    size_t entries;
  };

  // An entry of another mask that shares the bucket and matches is older than any behind it, so it will do.
  [[gnu::always_inline]] Entry* probe(const Mask& mask, const Label& message) noexcept {
    for (MatchIndex::Node& node : index_.bucket(mask.hash(message))) {
      if (auto& entry = static_cast<Entry&>(node); entry.pattern.matches(message)) [[likely]]
        return &entry;
    }
    return nullptr;
  }

  [[gnu::noinline]] Entry* find_among_others(Label message, Entry* oldest) noexcept {
    for (size_t i = 0; i < masks_.size(); ++i) {
      Entry* entry = masks_[i].entries != 0 ? probe(masks_[i].mask, message) : nullptr;
      if (entry != nullptr && (oldest == nullptr || entry->sequence < oldest->sequence)) oldest = entry;
    }
    return oldest;
  }

  [[gnu::noinline]] void forget_mask(const Mask& mask) noexcept {
    if (mask == main_mask_) return;
    --use_of(mask)->entries;
    --other_entries_;
  }

  MaskUse* use_of(const Mask& mask) noexcept {
    for (size_t i = 0; i < masks_.size(); ++i) {
      if (masks_[i].mask == mask) return &masks_[i];
    }
    return nullptr;
  }

  [[gnu::noinline]] MaskUse* start_using(const Mask& mask) noexcept {
    for (size_t i = masks_.size(); i-- > 0;) {
      if (masks_[i].entries != 0) continue;
      masks_[i] = masks_.back();
      masks_.pop_back();
    }
    return masks_.reserve(1) ? &(masks_.push() = {mask, 0}) : nullptr;
  }

  // Most applications use one mask at a time. Only entries with another are counted by mask.
  Mask main_mask_{};
  size_t other_entries_ = 0;
  Ring<MaskUse> masks_;
  MatchIndex index_;
  size_t size_ = 0;
  uint64_t next_sequence_ = 0;
};

// Messages that wait for a receive.
class UnexpectedQueue {
 public:
  static constexpr size_t index_count = 6;

  struct Entry : Hook<> {
    struct Node : MatchIndex::Node {
      Entry* entry;
    };
    Label label;
    std::array<Node, index_count> nodes;
  };

  bool empty() const noexcept { return size_ == 0; }

  void push(Entry& entry) noexcept {
    arrivals_.push_back(entry);
    ++size_;
    for (size_t i = 0; i < indexes_used_; ++i) add_to_index(i, entry);
  }

  Entry* find(const Pattern& pattern) noexcept {
    if (empty()) return nullptr;
    MatchIndex* index = index_for(pattern.mask);
    if (index == nullptr) [[unlikely]] {
      const auto found = std::find_if(arrivals_.begin(), arrivals_.end(),
                                      [&](const Entry& entry) { return pattern.matches(entry.label); });
      return found != arrivals_.end() ? &*found : nullptr;
    }
    for (MatchIndex::Node& node : index->bucket(pattern.hash())) {
      Entry* entry = static_cast<Entry::Node&>(node).entry;
      if (pattern.matches(entry->label)) return entry;
    }
    return nullptr;
  }

  void remove(Entry& entry) noexcept {
    entry.unlink();
    --size_;
    for (size_t i = 0; i < indexes_used_; ++i) entry.nodes[i].unlink();
  }

  // Oldest first. `visit` may remove the entry that it is given.
  template <class Visit>
  void for_each(Visit visit) noexcept {
    for (auto next = arrivals_.begin(); next != arrivals_.end();) visit(*next++);
  }

  // Call it after changing the labels of entries.
  void labels_changed() noexcept {
    for (size_t i = 0; i < indexes_used_; ++i) rebuild(i);
  }

 private:
  struct Index {
    Mask mask;
    uint64_t last_search;
    MatchIndex buckets;
  };

  void add_to_index(size_t i, Entry& entry) noexcept {
    entry.nodes[i].entry = &entry;
    indexes_[i].buckets.insert(entry.nodes[i], indexes_[i].mask.hash(entry.label), size_);
  }

  void rebuild(size_t i) noexcept {
    for (Entry& entry : arrivals_) {
      entry.nodes[i].unlink();
      add_to_index(i, entry);
    }
  }

  MatchIndex* index_for(const Mask& mask) noexcept {
    ++searches_;
    for (size_t i = 0; i < indexes_used_; ++i) {
      if (indexes_[i].mask != mask) continue;
      indexes_[i].last_search = searches_;
      return &indexes_[i].buckets;
    }
    return make_index(mask);
  }

  // An index gives way only after long disuse, or many masks would each pay for building one.
  [[gnu::noinline]] MatchIndex* make_index(const Mask& mask) noexcept {
    constexpr uint64_t long_disuse = 64;
    Index* index =
        indexes_used_ < index_count
            ? &indexes_[indexes_used_++]
            : std::min_element(indexes_.begin(), indexes_.end(),
                               [](const Index& a, const Index& b) { return a.last_search < b.last_search; });
    if (index->last_search != 0 && searches_ - index->last_search < long_disuse) return nullptr;
    index->mask = mask;
    index->last_search = searches_;
    rebuild(static_cast<size_t>(index - indexes_.data()));
    return &index->buckets;
  }

  size_t size_ = 0;
  size_t indexes_used_ = 0;
  uint64_t searches_ = 0;
  List<Entry> arrivals_;
  std::array<Index, index_count> indexes_{};
};

}  // namespace forkverbs::rdm
