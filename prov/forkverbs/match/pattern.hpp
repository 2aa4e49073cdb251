// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <cstdint>

namespace forkverbs::match {

// In a receive: any sender. In a message: one that the address vector does not hold.
inline constexpr uint64_t any_source = UINT64_MAX;

// Who sent a message, and its tag.
struct Label {
  uint64_t source;
  uint64_t tag;
};

// The parts of a label that a receive looks at. Applications use few masks, so each can have a hash key.
struct Mask {
  uint64_t source;
  uint64_t tag;

  bool operator==(const Mask&) const = default;
  // Ignored bits count as ones, since a source or a tag of zero is common.
  uint64_t key(const Label& label) const noexcept {
    return (label.tag | ~tag) + (label.source | ~source) * 0x27d4eb4f;
  }
};

// What a receive accepts.
struct Pattern {
  Label label;
  Mask mask;

  static Pattern of(uint64_t source, uint64_t tag, uint64_t ignore) noexcept {
    return {{source, tag}, {source == any_source ? 0 : ~uint64_t{0}, ~ignore}};
  }
  uint64_t key() const noexcept { return mask.key(label); }
  bool matches(const Label& message) const noexcept {
    return ((label.tag ^ message.tag) & mask.tag) == 0 &&
           ((label.source ^ message.source) & mask.source) == 0;
  }
};

}  // namespace forkverbs::match
