// SPDX-License-Identifier: BSD-2-Clause
#include "core/poll_set.hpp"

namespace forkverbs::core {
namespace {

constinit fi_ops fid_operations = [] {
  auto table = unsupported<fi_ops>();
  table.close = MemberEntry<PollSet>::close;
  return table;
}();

constinit fi_ops_poll poll_operations = [] {
  auto table = unsupported<fi_ops_poll>();
  table.poll = MemberEntry<PollSet>::data<&PollSet::poll>;
  table.poll_add = MemberEntry<PollSet>::control<&PollSet::add>;
  table.poll_del = MemberEntry<PollSet>::control<&PollSet::remove>;
  return table;
}();

}  // namespace

Result<fid_poll*> PollSet::open(Domain& domain, const fi_poll_attr& attributes, void* context) {
  if (attributes.flags != 0) return fail(FI_EBADFLAGS);
  return new PollSet{domain, context};
}

PollSet::PollSet(Domain& domain, void* context) : Object{fid_operations, context}, Guarded{domain} {
  start_group();
  ops = &poll_operations;
}

int PollSet::poll(void** contexts, int count) noexcept {
  if (count < 0 || (contexts == nullptr && count > 0)) return -FI_EINVAL;
  int found = 0;
  // A source may let go of the lock for a moment, and the list may then change.
  for (size_t i = 0; i < watched_.size() && found < count; ++i) {
    void* context = watched_[i].handle->context;
    if (watched_[i].pollable->poll()) contexts[found++] = context;
  }
  return found;
}

int PollSet::add(struct fid* handle, uint64_t flags) {
  if (flags != 0) return -FI_EBADFLAGS;
  Watched added{.handle = handle};
  if (auto* cq = object_if<Cq>(handle)) {
    added.pollable = cq;
    added.cq = Use{*cq};
  } else if (auto* counter = object_if<Counter>(handle)) {
    added.pollable = counter;
    added.counter = Use{*counter};
  }
  if (added.pollable == nullptr || &added.pollable->domain() != &domain()) return -FI_EINVAL;
  join(*added.pollable);
  watched_.push_back(std::move(added));
  return 0;
}

int PollSet::remove(struct fid* handle, uint64_t flags) noexcept {
  if (flags != 0) return -FI_EBADFLAGS;
  const size_t removed = std::erase_if(watched_, [=](const Watched& each) { return each.handle == handle; });
  return removed != 0 ? 0 : -FI_EINVAL;
}

}  // namespace forkverbs::core
