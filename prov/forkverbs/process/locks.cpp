// SPDX-License-Identifier: BSD-2-Clause
#include "process/locks.hpp"

namespace forkverbs::process {
namespace {

constinit std::array<Mutex, rank_count> global_locks;
constinit std::array<ObjectLock*, rank_count> object_locks{};
constinit std::array<Mutex, 16> pinning_locks;

// The lists change under this lock and the control lock together, so either one is enough to walk them.
// Nothing is taken inside this one, which lets a thread that may hold any other lock take it.
Mutex& list_lock() noexcept {
  return global_locks.back();
}

Mutex& take_pinning_lock() noexcept {
  current_epoch();
  for (Mutex& lock : pinning_locks) {
    if (lock.try_lock()) return lock;
  }
  // Thread pointers share their low bits, so a prime spreads the waiters over the locks.
  constexpr ThreadId prime = 251;
  Mutex& lock = pinning_locks[this_thread() % prime % pinning_locks.size()];
  lock.lock();
  return lock;
}

}  // namespace

PinningSection::PinningSection() noexcept : guard_{take_pinning_lock(), std::adopt_lock} {}

Mutex& global_lock(Rank rank) noexcept {
  return global_locks[static_cast<size_t>(rank)];
}

ObjectLock::ObjectLock(Rank rank) noexcept : link_to_this_{&object_locks[static_cast<size_t>(rank)]} {
  const ControlSection control;
  const std::lock_guard list{list_lock()};
  next_ = *link_to_this_;
  if (next_ != nullptr) next_->link_to_this_ = &next_;
  *link_to_this_ = this;
}

ObjectLock::~ObjectLock() {
  const ControlSection control;
  const std::lock_guard list{list_lock()};
  *link_to_this_ = next_;
  if (next_ != nullptr) next_->link_to_this_ = link_to_this_;
}

template <class Visit>
void ObjectLock::for_each(Visit visit) noexcept {
  for (size_t rank = 0; rank < rank_count; ++rank) {
    visit(global_locks[rank]);
    if (rank == static_cast<size_t>(Rank::pinning)) {
      for (Mutex& lock : pinning_locks) visit(lock);
    }
    for (ObjectLock* lock = object_locks[rank]; lock != nullptr; lock = lock->next_) visit(*lock);
  }
}

bool holds_any_lock() noexcept {
  if (list_lock().held_by_this_thread()) return true;
  const std::lock_guard list{list_lock()};
  bool held = false;
  ObjectLock::for_each([&](Mutex& lock) { held |= &lock != &list_lock() && lock.held_by_this_thread(); });
  return held;
}

void acquire_all_locks() noexcept {
  ObjectLock::for_each([](Mutex& lock) { lock.lock(); });
}

void release_all_locks() noexcept {
  // The control lock comes early in the walk, and must outlast it.
  const std::lock_guard control{global_lock(Rank::control)};
  ObjectLock::for_each([](Mutex& lock) {
    // Another library's fork handler may have opened an object since.
    if (lock.held_by_this_thread()) lock.unlock();
  });
}

void reset_all_locks(bool taken_for_fork) noexcept {
  ObjectLock::for_each([=](Mutex& lock) { lock.reset(taken_for_fork); });
}

}  // namespace forkverbs::process
