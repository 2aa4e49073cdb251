// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <array>
#include <boost/intrusive/list.hpp>
#include <cstdint>
#include <memory>
#include <new>
#include <span>
#include <utility>

namespace forkverbs::rdm {

template <class Tag = void>
using Hook = boost::intrusive::list_base_hook<boost::intrusive::tag<Tag>,
                                              boost::intrusive::link_mode<boost::intrusive::auto_unlink>>;

template <class T, class Tag = void>
using List = boost::intrusive::list<T, boost::intrusive::base_hook<Hook<Tag>>,
                                    boost::intrusive::constant_time_size<false>>;

// In a receive: any sender. In a message: one that the address vector does not hold.
inline constexpr uint64_t any_source = UINT64_MAX;

// Who sent a message, and its tag.
struct Label {
  uint64_t source;
  uint64_t tag;
};

// The parts of a label that a receive looks at. Applications use few of these, so each gets a hash.
struct Mask {
  uint64_t source;
  uint64_t tag;

  bool operator==(const Mask&) const = default;

  uint64_t hash(const Label& label) const noexcept {
    return ((label.tag & tag) + (label.source & source) * 0x27d4eb4f) * 0x9e3779b97f4a7c15;
  }
};

// What a receive accepts.
struct Pattern {
  Label label;
  Mask mask;

  static Pattern of(uint64_t source, uint64_t tag, uint64_t ignore) noexcept {
    return {{source, tag}, {source == any_source ? 0 : ~uint64_t{0}, ~ignore}};
  }

  uint64_t hash() const noexcept { return mask.hash(label); }
  bool matches(const Label& message) const noexcept {
    return ((label.tag ^ message.tag) & mask.tag) == 0 &&
           ((label.source ^ message.source) & mask.source) == 0;
  }
};

// Hash buckets that keep the order of insertion, which Boost's unordered containers do not promise.
// Inserting cannot fail: without memory to grow, the buckets just get longer.
class MatchIndex {
 public:
  struct Node : Hook<> {
    uint64_t hash;
  };

  MatchIndex() = default;
  MatchIndex(const MatchIndex&) = delete;
  MatchIndex& operator=(const MatchIndex&) = delete;

  // `population` is how many nodes there will be. A node leaves by unlinking itself.
  void insert(Node& node, uint64_t hash, size_t population) noexcept {
    if (!has_room(population)) [[unlikely]]
      grow();
    insert(node, hash);
  }

  bool has_room(size_t population) const noexcept { return population <= buckets_.size(); }
  void insert(Node& node, uint64_t hash) noexcept {
    node.hash = hash;
    bucket(hash).push_back(node);
  }

  List<Node>& bucket(uint64_t hash) noexcept { return buckets_[hash >> shift_]; }
  std::span<List<Node>> buckets() noexcept { return buckets_; }

 private:
  static constexpr unsigned first_bits = 4;
  static constexpr unsigned growth_bits = 2;

  [[gnu::cold, gnu::noinline]] void grow() noexcept {
    const size_t count = buckets_.size() << growth_bits;
    std::unique_ptr<List<Node>[]> larger { new (std::nothrow) List<Node>[ count ] };
    if (!larger) return;
    shift_ -= growth_bits;
    for (List<Node>& old : std::exchange(buckets_, {larger.get(), count})) {
      old.clear_and_dispose([this](Node* node) { bucket(node->hash).push_back(*node); });
    }
    grown_ = std::move(larger);
  }

  std::array<List<Node>, size_t{1} << first_bits> first_;
  std::unique_ptr<List<Node>[]> grown_;
  std::span<List<Node>> buckets_{first_};
  unsigned shift_ = 64 - first_bits;
};

}  // namespace forkverbs::rdm
