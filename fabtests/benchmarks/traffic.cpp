// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/benchmarks/traffic.hpp"

#include <sched.h>
#include <unistd.h>

#include <utility>

#include "fabtests/benchmarks/spy.hpp"
#include "fabtests/common/deadline.hpp"
#include "fabtests/common/failure.hpp"

namespace fabtests::bench {
namespace {

// No protocol needs more empty polls than this before the other side has to act.
constexpr unsigned polls_alone = 4;
constexpr size_t sampling_stride = 4096;

// Calls `visit` for the first bytes of each page of a buffer, and for its last bytes.
template <class Visit>
void for_each_sample(Slice buffer, uint64_t seed, Visit visit) {
  for (size_t offset = 0; offset + small_size < buffer.size; offset += sampling_stride) {
    visit(buffer.part(offset, small_size), seed + offset);
  }
  visit(buffer.part(buffer.size - small_size, small_size), ~seed);
}

}  // namespace

unsigned Traffic::Patience::spend() {
  if (++turns_ == polls_alone) end_ = time(nullptr) + static_cast<time_t>(patience());
  if (turns_ > polls_alone && time(nullptr) > end_) fail("waiting for the other side", FI_ETIMEDOUT);
  return turns_;
}

void Traffic::receive(Side side, Slice into) {
  post(side, 1, [&] { return transport_.receive(side, into); });
}

void Traffic::inject(Slice from) {
  post(client, 0, [&] { return transport_.inject(from); });
  has_injected_ = true;
}

void Traffic::send(Side side, Slice from) {
  if (transport_.prefers_inject(from.size)) return inject(from);
  post(side, 1, [&] { return transport_.send(side, from); });
}

void Traffic::set_lockstep(bool lockstep) {
  nic_.reset();
  latest_ = {};
  cqs_of_ = {};
  if (lockstep) nic_.emplace();
}

void Traffic::step_nic(Side caller) {
  if (!nic_) return;
  latest_ = nic_->step();
  cqs_of_[caller] |= latest_.read_cqs;
  doorbells_ += latest_.doorbells;
  signalled_ += latest_.signalled;
}

bool Traffic::has_work(Side side) const {
  return (latest_.waiting_cqs & (cqs_of_[side] | ~cqs_of_[other(side)])) != 0;
}

size_t Traffic::collect(Side side) {
  if (settling_ == yield && !nic_) sched_yield();
  if (settling_ > 0) usleep(settling_);
  const size_t count = transport_.poll(side);
  step_nic(side);
  require(count <= owed_[side], "a completion came that was not due");
  owed_[side] -= count;
  return count;
}

void Traffic::poll(Side side) {
  const uint64_t before = VerbsSpy::calls().completions;
  if (collect(side) != 0) return;
  ++empty_polls_;
  if (VerbsSpy::calls().completions == before && latest_.read_cqs == 0 && latest_.doorbells == 0)
    ++idle_polls_;
}

void Traffic::await(Side side) {
  for (Patience patience; owed_[side] != 0;) {
    const size_t before = owed_[side];
    poll(side);
    if (owed_[side] != before) continue;
    const bool is_stuck = patience.spend() >= polls_alone;
    if (is_stuck || (nic_ && !has_work(side))) poll(other(side));
  }
}

void Traffic::visit(Side side) {
  collect(side);
}

void Traffic::visit_if_needed(Side side) {
  if (!nic_ || has_work(side)) visit(side);
}

void Traffic::finish_sends() {
  if (std::exchange(has_injected_, false)) visit(client);
  await(client);
}

void Traffic::transfer(size_t count, size_t size) {
  for (size_t i = 0; i < count; ++i) receive(server, slot(server, i, size));
  for (size_t i = 0; i < count; ++i) send(client, slot(client, i, size));
  await(server);
  finish_sends();
}

void Traffic::exchange(size_t count, size_t size) {
  stamp(client, count, size);
  transfer(count, size);
  verify(server, count, size);
}

void Traffic::stamp(Side side, size_t count, size_t size) {
  seed_ += window;
  for (size_t i = 0; i < count; ++i) for_each_sample(slot(side, i, size), seed_ + i, fill_pattern);
  transport_.meter().flush_cache();
}

void Traffic::verify(Side side, size_t count, size_t size, size_t first_slot) const {
  const auto expect = [](Slice sample, uint64_t seed) { check_pattern(sample, seed, "a transfer"); };
  for (size_t i = 0; i < count; ++i) for_each_sample(slot(side, first_slot + i, size), seed_ + i, expect);
}

}  // namespace fabtests::bench
