// SPDX-License-Identifier: BSD-2-Clause
#include "memory/cache.hpp"

#include "base/settings.hpp"
#include "base/statistics.hpp"
#include "memory/fork_policy.hpp"

namespace forkverbs::memory {
namespace {

// Guards the list. It comes before the caches' own locks, of which a thread holds one at a time.
using CachesSection = process::Section<process::Rank::cache>;

constinit process::PerProcess<boost::intrusive::list<Cache>> caches;

}  // namespace

Cache::Cache(ProtectionDomain& domain) noexcept
    : domain_{domain},
      index_{settings.cache_max_count, settings.cache_max_size},
      may_join_monitor_{settings.cache_enabled && settings.cache_max_count != 0 &&
                        settings.cache_max_size != 0} {
  const CachesSection section;
  caches.get().push_back(*this);
}

Cache::~Cache() {
  if (origin_.is_inherited()) return;
  const CachesSection section;
  caches.get().erase(caches.get().iterator_to(*this));
  index_.retire_overlapping(all_addresses);
  if (UnmapMonitor* monitor = monitor_) monitor->leave();
}

Result<Lease> Cache::acquire(const void* start, size_t length, int access, process::ThreadId owner) noexcept {
  const Result<Range> bytes = Range::of(start, length);
  if (!bytes) return fail(bytes.error());
  {
    const std::lock_guard guard{lock_};
    if (CacheEntry* entry = find(*bytes, access, owner)) [[likely]]
      return Lease{*this, *entry};
  }
  return acquire_new(*bytes, access, owner);
}

bool Cache::evict_idle() noexcept {
  const CachesSection section;
  bool evicted = false;
  for (Cache& cache : caches.get()) {
    const std::lock_guard guard{cache.lock_};
    while (cache.index_.evict_oldest()) evicted = true;
  }
  return evicted;
}

void Cache::flush_all() noexcept {
  const CachesSection section;
  for (Cache& cache : caches.get()) {
    const std::lock_guard guard{cache.lock_};
    cache.index_.retire_overlapping(all_addresses);
  }
}

// Holds the entry that it finds.
inline CacheEntry* Cache::find(Range bytes, int access, process::ThreadId owner) noexcept {
  drop_unmapped();
  CacheEntry* entry = index_.find(bytes, access);
  if (entry == nullptr) return nullptr;
  if (entry->owner != owner) [[unlikely]] {
    // The last owner may be inside munmap, and the new one may have been given the address already.
    if (monitor_.load()->may_have_event_under_way()) {
      index_.retire(*entry);
      return nullptr;
    }
    drop_unmapped();
    entry = index_.find(bytes, access);
    if (entry == nullptr) return nullptr;
    entry->owner = owner;
  }
  index_.hold(*entry);
  statistics.cache_hits.fetch_add(1, std::memory_order_relaxed);
  return entry;
}

[[gnu::noinline]] Result<Lease> Cache::acquire_new(Range bytes, int access,
                                                   process::ThreadId owner) noexcept {
  statistics.cache_misses.fetch_add(1, std::memory_order_relaxed);
  return making_room([&] { return add(bytes, access, owner); });
}

Result<Lease> Cache::add(Range bytes, int access, process::ThreadId owner) noexcept {
  const std::lock_guard guard{lock_};
  CacheEntry* entry = index_.create(bytes, access);
  if (entry == nullptr) return fail(FI_ENOMEM);
  Lease lease{*this, *entry};
  // Watching comes before pinning, so that no change can slip between the two.
  entry->watch = watch(bytes);
  FV_TRY_ASSIGN(entry->registration, Registration::create(domain_, bytes.data(), bytes.size(), access));
  entry->owner = owner;
  // Another thread may have added the same memory since we looked.
  if (entry->watch && index_.find(bytes, access) == nullptr) index_.insert(*entry);
  return lease;
}

// Empty if the range is not to be cached.
UnmapMonitor::Watch Cache::watch(Range bytes) noexcept {
  if (std::exchange(may_join_monitor_, false)) join_monitor();
  UnmapMonitor* monitor = monitor_;
  if (monitor == nullptr) return {};
  if (monitor->is_full()) index_.evict_oldest();
  auto watched = monitor->watch(bytes);
  if (!watched || !index_.make_room(bytes.size())) return {};
  return std::move(*watched);
}

void Cache::join_monitor() noexcept {
  if (!may_start_thread()) {
    FV_INFO(FI_LOG_MR, "the registration cache is off: on this kernel its thread would make a fork unsafe");
    return;
  }
  const auto monitor = UnmapMonitor::join();
  if (!monitor) {
    FV_INFO(FI_LOG_MR, "the registration cache is off (%s): allow the userfaultfd system call to have it",
            error_text(monitor.error()));
    return;
  }
  const UnmapLog::Cursor now = (*monitor)->log().settled();
  seen_version_ = now.version;
  log_position_ = now.position;
  monitor_ = *monitor;
}

void Cache::read_log() noexcept {
  const std::lock_guard guard{lock_};
  UnmapLog::Cursor cursor{seen_version_, log_position_};
  monitor_.load()->log().read(cursor, [this](Range gone) { index_.retire_overlapping(gone); });
  seen_version_ = cursor.version;
  log_position_ = cursor.position;
}

void Cache::release(CacheEntry& entry) noexcept {
  if (origin_.is_inherited()) [[unlikely]]
    return;
  const std::lock_guard guard{lock_};
  index_.release(entry);
}

}  // namespace forkverbs::memory
