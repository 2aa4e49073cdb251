// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "memory/cache_index.hpp"
#include "memory/unmap_monitor.hpp"

namespace forkverbs::memory {

class Cache;

// Keeps a range registered for as long as it lives. It must go before its cache does.
class Lease {
 public:
  Lease() = default;
  Lease(Lease&& other) noexcept : cache_{other.cache_}, entry_{std::exchange(other.entry_, nullptr)} {}
  Lease& operator=(Lease&& other) noexcept {
    reset();
    cache_ = other.cache_;
    entry_ = std::exchange(other.entry_, nullptr);
    return *this;
  }
  ~Lease() { reset(); }

  uint32_t lkey() const noexcept { return entry_->registration.lkey(); }
  uint32_t rkey() const noexcept { return entry_->registration.rkey(); }
  explicit operator bool() const noexcept { return entry_ != nullptr; }
  inline void reset() noexcept;

 private:
  friend class Cache;
  Lease(Cache& cache, CacheEntry& entry) noexcept : cache_{&cache}, entry_{&entry} {}

  Cache* cache_ = nullptr;
  CacheEntry* entry_ = nullptr;
};

// One domain's registrations, kept for reuse until their memory goes. Any thread may call it.
// A child may only destroy one that it inherited.
class Cache : public boost::intrusive::list_base_hook<NormalLink> {
 public:
  explicit Cache(ProtectionDomain& domain) noexcept;
  Cache(const Cache&) = delete;
  Cache& operator=(const Cache&) = delete;
  ~Cache();

  // What cannot be cached is registered for the life of the lease. Logs no failure; see explain_failure.
  // `owner` is the thread that handed us the buffer, and so presumably the one that maps and unmaps it.
  Result<Lease> acquire(const void* start, size_t length, int access,
                        process::ThreadId owner = process::this_thread()) noexcept;

  // Unpins memory that the application has unmapped. Two loads when there is none.
  void drop_unmapped() noexcept {
    const UnmapMonitor* monitor = monitor_.load(std::memory_order_acquire);
    if (monitor != nullptr && monitor->log().has_news(seen_version_.load(std::memory_order_relaxed)))
        [[unlikely]]
      read_log();
  }

  // Drops what is not in use from every cache, since the limits on pinning are the whole process's.
  // True if there was any.
  static bool evict_idle() noexcept;

  // Calls `pin`, and once more if it lacked room that idle registrations could give up.
  template <class Pin>
  static auto making_room(Pin pin) noexcept {
    auto result = pin();
    if (!result && result.error() == -FI_ENOMEM && evict_idle()) return pin();
    return result;
  }

  // Empties every cache. Leases stay valid.
  static void flush_all() noexcept;

 private:
  friend class Lease;

  CacheEntry* find(Range bytes, int access, process::ThreadId owner) noexcept;
  Result<Lease> acquire_new(Range bytes, int access, process::ThreadId owner) noexcept;
  Result<Lease> add(Range bytes, int access, process::ThreadId owner) noexcept;
  UnmapMonitor::Watch watch(Range bytes) noexcept;
  void join_monitor() noexcept;
  void read_log() noexcept;
  void release(CacheEntry& entry) noexcept;

  ProtectionDomain& domain_;
  process::Origin origin_;
  process::ObjectLock lock_{process::Rank::cache};
  CacheIndex index_;
  bool may_join_monitor_;
  std::atomic<UnmapMonitor*> monitor_{nullptr};
  std::atomic<uint64_t> seen_version_{0};
  uint64_t log_position_ = 0;
};

inline void Lease::reset() noexcept {
  if (entry_ != nullptr) cache_->release(*std::exchange(entry_, nullptr));
}

}  // namespace forkverbs::memory
