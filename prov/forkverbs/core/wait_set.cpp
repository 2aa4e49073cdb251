// SPDX-License-Identifier: BSD-2-Clause
#include "core/wait_set.hpp"

#include "base/clock.hpp"
#include "core/counter.hpp"
#include "core/cq.hpp"
#include "core/eq.hpp"
#include "core/op_table.hpp"

namespace forkverbs::core {
namespace {

constinit fi_ops fid_operations = [] {
  auto table = unsupported<fi_ops>();
  table.close = Entry<WaitSet>::close;
  table.control = Entry<WaitSet>::control<&WaitSet::control>;
  return table;
}();

constinit fi_ops_wait wait_operations = [] {
  auto table = unsupported<fi_ops_wait>();
  table.wait = Entry<WaitSet>::cancellable<&WaitSet::wait>;
  return table;
}();

}  // namespace

Status WaitSet::Membership::join(fi_wait_obj kind, fid_wait* set) {
  if (kind != FI_WAIT_SET) return {};
  auto* joined = object_if<WaitSet>(set != nullptr ? &set->fid : nullptr);
  if (joined == nullptr) return fail(FI_EINVAL);
  FV_TRY(joined->make_current());
  FV_TRY(joined->wait_.watch(member_.wait_fd()));
  joined->members_.push_back(&member_);
  set_ = Use{*joined};
  return {};
}

// Closing the member's descriptor takes it out of the epoll set.
WaitSet::Membership::~Membership() {
  if (set_) std::erase(set_->members_, &member_);
}

Result<fid_wait*> WaitSet::open(Fabric& fabric, const fi_wait_attr& attributes) {
  if (attributes.flags != 0) return fail(FI_EBADFLAGS);
  if (attributes.wait_obj == FI_WAIT_NONE || attributes.wait_obj == FI_WAIT_SET) return fail(FI_EINVAL);
  FV_TRY(WaitObject::check(attributes.wait_obj));
  auto set = std::make_unique<WaitSet>(fabric, attributes.wait_obj);
  FV_TRY(set->make_current());
  return set.release();
}

WaitSet::WaitSet(Fabric& fabric, fi_wait_obj kind) noexcept
    : Object{fid_operations, nullptr}, fabric_{fabric}, wait_{kind} {
  ops = &wait_operations;
}

Status WaitSet::make_current() noexcept {
  if (epoch_ == process::current_epoch()) return {};
  FV_TRY(wait_.build());
  for (Waitable* member : members_) {
    if (const int result = member->try_wait(); result != 0 && result != -FI_EAGAIN) return fail(result);
    FV_TRY(wait_.watch(member->wait_fd()));
  }
  epoch_ = process::current_epoch();
  return {};
}

int WaitSet::try_wait() noexcept {
  const process::ControlSection section;
  if (const Status status = make_current(); !status) return status.error();
  for (Waitable* member : members_) {
    if (const int result = member->try_wait(); result != 0) return result;
  }
  return 0;
}

int WaitSet::wait(int timeout_ms) {
  for (const Deadline deadline{timeout_ms};; wait_.sleep(deadline.remaining_ms())) {
    if (const int result = try_wait(); result != 0) return result == -FI_EAGAIN ? 0 : result;
    if (deadline.passed()) return -FI_ETIMEDOUT;
  }
}

int WaitSet::control(int command, void* argument) noexcept {
  const Status status = make_current();
  return status ? wait_.control(command, argument) : status.error();
}

Waitable* waitable_of(fid* handle) noexcept {
  if (auto* cq = object_if<Cq>(handle)) return cq;
  if (auto* counter = object_if<Counter>(handle)) return counter;
  if (auto* eq = object_if<Eq>(handle)) return eq;
  return object_if<WaitSet>(handle);
}

}  // namespace forkverbs::core
