// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <vector>

#include "core/counter.hpp"
#include "core/cq.hpp"

namespace forkverbs::core {

// Drives several CQs and counters in one call, and names those that have news.
class PollSet final : public Object<fid_poll, FI_CLASS_POLL>, public Guarded {
 public:
  static Result<fid_poll*> open(Domain& domain, const fi_poll_attr& attributes, void* context);
  PollSet(Domain& domain, void* context);

  int poll(void** contexts, int count) noexcept;
  int add(struct fid* handle, uint64_t flags);
  int remove(struct fid* handle, uint64_t flags) noexcept;

 private:
  struct Watched {
    struct fid* handle;
    Pollable* pollable;
    Use<Cq> cq;
    Use<Counter> counter;
  };

  std::vector<Watched> watched_;
};

}  // namespace forkverbs::core
