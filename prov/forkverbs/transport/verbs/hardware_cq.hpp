// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "core/domain.hpp"

namespace forkverbs::transport {

// A completion queue on the device, with a descriptor to sleep on if that is wanted.
// Destroy its queue pairs first.
class HardwareCq {
 public:
  HardwareCq() = default;
  HardwareCq(const HardwareCq&) = delete;
  HardwareCq& operator=(const HardwareCq&) = delete;
  ~HardwareCq();

  // `entries` is cut to the device's limit.
  Status create(core::Domain& domain, size_t entries, bool with_fd, int vector = 0) noexcept;

  ibv_cq* get() const noexcept { return cq_.get(); }
  size_t capacity() const noexcept { return static_cast<size_t>(cq_->cqe); }
  int fd() const noexcept { return fd_.get(); }
  const verbs::AsyncMarks& marks() const noexcept { return marks_; }

  // Whether it holds `entries`, if need be after growing. Not every driver can resize a queue.
  bool make_room(size_t entries) noexcept;

  // Makes the descriptor readable at the next completion, and not before. Poll once more after this.
  void arm() noexcept;

 private:
  verbs::AsyncMarks marks_;
  verbs::CompletionChannel channel_;
  process::Descriptor fd_{process::Descriptor::Kind::borrowed};
  verbs::Cq cq_;
  size_t limit_ = 0;
};

}  // namespace forkverbs::transport
