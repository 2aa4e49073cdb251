// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/benchmarks/spy.hpp"

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <ctime>
#include <map>

#undef ibv_reg_mr

namespace fabtests::bench {
namespace {

// Each open device, with the driver's own entry points. Never destroyed: libraries close devices at exit.
std::map<ibv_context*, ibv_context_ops>& devices = *new std::map<ibv_context*, ibv_context_ops>;
VerbsCalls verbs_calls;
std::atomic<uint64_t> registration_count;

constexpr clockid_t stoppable_clocks = CLOCK_BOOTTIME + 1;
timespec stopped_at[stoppable_clocks];
std::atomic<bool> clock_is_stopped;

template <class Function>
Function* verbs_function(const char* name, const char* version) {
  return reinterpret_cast<Function*>(dlvsym(RTLD_NEXT, name, version));
}

int ask_kernel_for_time(clockid_t clock, timespec* time) {
  return static_cast<int>(syscall(SYS_clock_gettime, clock, time));
}

// Libraries read the clock before this program's constructors run.
constinit auto* read_clock = ask_kernel_for_time;

[[gnu::constructor]] void use_vdso() {
  read_clock = reinterpret_cast<decltype(read_clock)>(dlsym(RTLD_NEXT, "clock_gettime"));
}

int post_send(ibv_qp* qp, ibv_send_wr* request, ibv_send_wr** refused) {
  ++verbs_calls.send_posts;
  return devices.at(qp->context).post_send(qp, request, refused);
}

int post_receive(ibv_qp* qp, ibv_recv_wr* request, ibv_recv_wr** refused) {
  ++verbs_calls.receive_posts;
  return devices.at(qp->context).post_recv(qp, request, refused);
}

int post_shared_receive(ibv_srq* srq, ibv_recv_wr* request, ibv_recv_wr** refused) {
  ++verbs_calls.receive_posts;
  return devices.at(srq->context).post_srq_recv(srq, request, refused);
}

int poll_cq(ibv_cq* cq, int most, ibv_wc* completions) {
  const int count = devices.at(cq->context).poll_cq(cq, most, completions);
  ++verbs_calls.polls;
  if (count > 0) verbs_calls.completions += count;
  return count;
}

}  // namespace

VerbsSpy::VerbsSpy() {
  verbs_calls = {};
  for (const auto& [context, driver] : devices) {
    context->ops.post_send = post_send;
    context->ops.post_recv = post_receive;
    context->ops.post_srq_recv = post_shared_receive;
    context->ops.poll_cq = poll_cq;
  }
}

VerbsSpy::~VerbsSpy() {
  for (const auto& [context, driver] : devices) context->ops = driver;
}

const VerbsCalls& VerbsSpy::calls() {
  return verbs_calls;
}

uint64_t registrations() {
  return registration_count;
}

StoppedClock::StoppedClock() {
  for (clockid_t clock = 0; clock < stoppable_clocks; ++clock) read_clock(clock, &stopped_at[clock]);
  clock_is_stopped = true;
}

StoppedClock::~StoppedClock() {
  clock_is_stopped = false;
}

void avoid_vdso() {
  read_clock = ask_kernel_for_time;
}

#pragma GCC visibility push(default)
extern "C" {

// It reads the clock even when that is stopped, so that a reading is never free.
int clock_gettime(clockid_t clock, timespec* time) noexcept {
  const int result = read_clock(clock, time);
  if (clock_is_stopped && clock >= 0 && clock < stoppable_clocks) *time = stopped_at[clock];
  return result;
}

// No device carries traffic without a protection domain.
ibv_pd* ibv_alloc_pd(ibv_context* context) {
  devices.try_emplace(context, context->ops);
  return verbs_function<decltype(ibv_alloc_pd)>("ibv_alloc_pd", "IBVERBS_1.1")(context);
}

int ibv_close_device(ibv_context* context) {
  devices.erase(context);
  return verbs_function<decltype(ibv_close_device)>("ibv_close_device", "IBVERBS_1.1")(context);
}

ibv_mr* ibv_reg_mr(ibv_pd* pd, void* start, size_t length, int access) {
  ++registration_count;
  return verbs_function<decltype(ibv_reg_mr)>("ibv_reg_mr", "IBVERBS_1.1")(pd, start, length, access);
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* start, size_t length, uint64_t iova, unsigned access) {
  ++registration_count;
  const auto next = verbs_function<decltype(ibv_reg_mr_iova2)>("ibv_reg_mr_iova2", "IBVERBS_1.8");
  return next(pd, start, length, iova, access);
}
}
#pragma GCC visibility pop

}  // namespace fabtests::bench
