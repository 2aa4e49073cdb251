// SPDX-License-Identifier: BSD-2-Clause
#include "memory/transfer_pins.hpp"

#include <sys/mman.h>

#include "memory/address_space.hpp"

namespace forkverbs::memory {

bool can_be_copied(Range bytes, bool is_written) noexcept {
  // MADV_POPULATE_READ and MADV_POPULATE_WRITE, of Linux 5.14.
  const int populate = is_written ? 23 : 22;
  const Range pages = bytes.rounded_out(base_page_size());
  if (madvise(pages.data(), pages.size(), populate) == 0) return true;
  if (madvise(nullptr, 0, populate) != 0) return is_fully_mapped(pages);
  // The advice is refused for mappings of devices too.
  return is_accessible(bytes.data(), bytes.size(), is_written ? PROT_WRITE : PROT_READ);
}

// One set of rights lets a cached registration serve every kind of transfer.
int TransferPins::access(const Cache& cache) const noexcept {
  if (use_ == Use::sink) return IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
  return use_ == Use::expose ? IBV_ACCESS_REMOTE_READ : cache.domain().full_local_access();
}

Status TransferPins::want(Cache& cache, size_t part, const iovec& buffer) noexcept {
  const auto bytes = Range::of(buffer.iov_base, buffer.iov_len);
  if (!bytes) return fail(FI_EFAULT);
  if (use_ != Use::expose && use_ != Use::sink && cache.may_keep()) {
    // While the transfer lasts, the whole entry stays pinned, and a fork copies it.
    constexpr size_t tolerable_excess = size_t{4} << 20;
    leases_[part] = cache.find(*bytes, access(cache), 2 * bytes->size() + tolerable_excess);
    if (leases_[part]) [[likely]]
      return {};
  } else if (keep_ == Cache::Keep::or_decline) {
    return can_be_copied(*bytes, is_written()) ? Status{} : fail(FI_EFAULT);
  }
  missing_ |= 1U << part;
  return {};
}

Status TransferPins::pin_missing(Cache& cache, IovList buffers) noexcept {
  for (size_t part = 0; missing_ != 0; ++part, missing_ >>= 1U) {
    if ((missing_ & 1U) == 0) continue;
    const Range bytes = *Range::of(buffers[part].iov_base, buffers[part].iov_len);
    auto lease = cache.add(bytes, access(cache), keep_);
    // Read-only memory cannot be pinned for writing, nor for a window.
    if (!lease && lease.error() == -FI_EFAULT && use_ == Use::read && keep_ != Cache::Keep::or_decline) {
      lease = cache.add(bytes, 0, Cache::Keep::never);
    }
    if (lease && *lease) {
      leases_[part] = std::move(*lease);
    } else if (!can_be_copied(bytes, is_written())) {
      missing_ = 0;
      return fail(FI_EFAULT);
    }
  }
  return {};
}

}  // namespace forkverbs::memory
