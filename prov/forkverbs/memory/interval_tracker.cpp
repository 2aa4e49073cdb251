// SPDX-License-Identifier: BSD-2-Clause
#include "memory/interval_tracker.hpp"

namespace forkverbs::memory {

IntervalTracker::Hold& IntervalTracker::Hold::operator=(Hold&& other) noexcept {
  reset();
  state_ = std::exchange(other.state_, {});
  origin_ = other.origin_;
  return *this;
}

void IntervalTracker::Hold::reset() noexcept {
  const State state = std::exchange(state_, {});
  if (state.tracker != nullptr && !origin_.is_inherited()) state.tracker->release(state);
}

Result<IntervalTracker::Hold> IntervalTracker::acquire(Range bytes) noexcept {
  if (bytes.empty()) return Hold{};
  const TrackerSection section;
  // Nodes come first, so that nothing can fail between marking pages and counting them.
  Boundary* const spare_first = nodes_.create();
  Boundary* const spare_last = spare_first != nullptr ? nodes_.create() : nullptr;
  if (spare_last == nullptr) {
    if (spare_first != nullptr) nodes_.destroy(spare_first);
    return fail(FI_ENOMEM);
  }

  const Range base_pages = bytes.rounded_out(base_page_size());
  Range pages = base_pages;
  int error = marker_.mark(pages);
  if (error == EINVAL) {
    pages = marker_.widen(pages);
    if (pages != base_pages) error = marker_.mark(pages);
  }

  Hold hold;
  hold.state_ = {.tracker = this,
                 .first = &pin(pages.start, spare_first),
                 .last = &pin(pages.end, spare_last),
                 .ragged_start = pages.start != bytes.start,
                 .ragged_end = pages.end != bytes.end,
                 .widened = pages != base_pages};
  hold.state_.first->ragged_starts += hold.state_.ragged_start ? 1 : 0;
  hold.state_.last->ragged_ends += hold.state_.ragged_end ? 1 : 0;
  add_holder(*hold.state_.first, *hold.state_.last);
  ++hold_count_;
  // Releasing the hold is the rollback.
  if (error != 0) return fail(error);
  return hold;
}

void IntervalTracker::release(const Hold::State& hold) noexcept {
  const TrackerSection section;
  hold.first->ragged_starts -= hold.ragged_start ? 1 : 0;
  hold.last->ragged_ends -= hold.ragged_end ? 1 : 0;
  remove_holder(*hold.first, *hold.last, hold.unmarks);
  unpin(*hold.first);
  unpin(*hold.last);
  if (--hold_count_ == 0) retry_stuck();
}

void IntervalTracker::retry_stuck() noexcept {
  const TrackerSection section;
  if (!std::exchange(has_stuck_, false)) return;
  for (auto node = boundaries_.begin(); node != boundaries_.end();) {
    Boundary& first = *node;
    Boundary* const last = std::exchange(first.stuck_until, nullptr);
    if (last == nullptr) {
      ++node;
      continue;
    }
    const uintptr_t resume_at = last->address;
    remove_holder(first, *last, true);
    unpin(first);
    unpin(*last);
    node = boundaries_.lower_bound(resume_at);
  }
}

void IntervalTracker::unmark_unheld(Range pages) noexcept {
  const TrackerSection section;
  for_each_unheld(pages, [this](Range unheld) { unmark(unheld); });
}

bool IntervalTracker::holds_any(Range pages) const noexcept {
  bool held = false;
  for_each_held(pages, [&](const Segment&) { held = true; });
  return held;
}

// Uses `spare`, or frees it.
IntervalTracker::Boundary& IntervalTracker::pin(uintptr_t address, Boundary* spare) noexcept {
  spare->address = address;
  const auto [node, is_new] = boundaries_.insert(*spare);
  if (!is_new) {
    nodes_.destroy(spare);
  } else if (node != boundaries_.begin()) {
    node->holders = std::prev(node)->holders;
  }
  ++node->ranges_ending_here;
  return *node;
}

void IntervalTracker::unpin(Boundary& boundary) noexcept {
  if (--boundary.ranges_ending_here != 0) return;
  boundaries_.erase(boundaries_.iterator_to(boundary));
  nodes_.destroy(&boundary);
}

void IntervalTracker::add_holder(Boundary& first, Boundary& last) noexcept {
  for (Boundary* node = &first; node != &last; node = &next(*node)) ++node->holders;
}

void IntervalTracker::remove_holder(Boundary& first, Boundary& last, bool unmarks) noexcept {
  for (Boundary* node = &first; node != &last; node = &next(*node)) --node->holders;
  if (!unmarks) return;
  // No two unheld segments touch: a node between them would be the end of a range that holds neither.
  for (Boundary* node = &first; node != &last;) {
    Boundary& following = next(*node);
    if (node->holders == 0) unmark_or_keep(*node, following);
    node = &following;
  }
}

// Unmarking the middle of a mapping splits it, which the kernel may refuse. What stays marked must stay
// known, or a child would find a hole there.
void IntervalTracker::unmark_or_keep(Boundary& first, Boundary& last) noexcept {
  if (unmark({first.address, last.address}) != ENOMEM) return;
  first.stuck_until = &last;
  ++first.ranges_ending_here;
  ++last.ranges_ending_here;
  add_holder(first, last);
  has_stuck_ = true;
}

int IntervalTracker::unmark(Range unheld) noexcept {
  const int error = marker_.unmark(unheld);
  if (error != EINVAL) return error;
  // Marking part of a huge page succeeds if the page is marked already, so a holder may not know that it
  // is on one. Such a page goes with its last holder.
  const size_t page_size = base_page_size();
  const Range head = marker_.widen({unheld.start, unheld.start + page_size});
  const Range tail = marker_.widen({unheld.end - page_size, unheld.end});
  const Range whole{holds_any(head) ? head.end : head.start, holds_any(tail) ? tail.start : tail.end};
  return whole.empty() ? 0 : marker_.unmark(whole);
}

}  // namespace forkverbs::memory
