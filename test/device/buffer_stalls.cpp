// SPDX-License-Identifier: BSD-2-Clause
// A fortified poll() is an inline function, which could not be replaced here.
#undef _FORTIFY_SOURCE
#include "test/device/buffer_stalls.hpp"

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdarg>
#include <string_view>
#include <thread>
#include <utility>

#include "fabtests/common/deadline.hpp"

namespace buffer_test {
namespace {

enum class State : uint8_t { open, armed, holding };

struct Gate {
  std::atomic<State> state{State::open};
  std::atomic<std::thread::id> owner;
};

std::array<Gate, 3> gates;
std::atomic<uint64_t> round_count;
std::atomic<uint64_t> registration_count;
thread_local const std::function<void()>* userfault_action = nullptr;

Gate& gate_of(Call call) {
  return gates.at(static_cast<size_t>(call));
}

void pass(Call call) {
  Gate& gate = gate_of(call);
  State expected = State::armed;
  if (gate.state != expected || gate.owner == std::this_thread::get_id() ||
      !gate.state.compare_exchange_strong(expected, State::holding)) {
    return;
  }
  for (const fabtests::Deadline deadline; gate.state == State::holding; usleep(500)) {
    if (deadline.expired()) gate.state = State::open;
  }
}

bool is_monitor() {
  std::array<char, 16> name{};
  prctl(PR_GET_NAME, name.data());
  return std::string_view{name.data()} == "forkverbs-unmap";
}

template <class Function>
Function* next_definition(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

Stall::Stall(Call call) : call_(call) {
  gate_of(call).owner = std::this_thread::get_id();
  gate_of(call).state = State::armed;
}

bool Stall::is_holding() const {
  return gate_of(call_).state == State::holding;
}

void Stall::await_thread() const {
  for (fabtests::Deadline deadline; !is_holding();) deadline.pause("a thread to stall");
}

void Stall::release() const {
  gate_of(call_).state = State::open;
}

BeforeUserfaultRequest::BeforeUserfaultRequest(std::function<void()> action) : action_(std::move(action)) {
  userfault_action = &action_;
}

BeforeUserfaultRequest::~BeforeUserfaultRequest() {
  userfault_action = nullptr;
}

uint64_t monitor_rounds() {
  return round_count;
}

uint64_t registrations() {
  return registration_count;
}

}  // namespace buffer_test

using namespace buffer_test;

#undef ibv_reg_mr
#pragma GCC visibility push(default)
extern "C" {

int poll(pollfd* waits, nfds_t count, int timeout) {
  static auto* const real = next_definition<decltype(poll)>("poll");
  if (is_monitor()) ++round_count;
  const int result = real(waits, count, timeout);
  if (result > 0 && is_monitor()) pass(Call::unmap_event);
  return result;
}

int ioctl(int fd, unsigned long request, ...) noexcept {
  static auto* const real = next_definition<int(int, unsigned long, ...)>("ioctl");
  va_list arguments;
  va_start(arguments, request);
  void* argument = va_arg(arguments, void*);
  va_end(arguments);
  if (_IOC_TYPE(request) == UFFDIO && userfault_action != nullptr)
    (*std::exchange(userfault_action, nullptr))();
  return real(fd, request, argument);
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* start, size_t length, uint64_t iova, unsigned access) {
  static auto* const real = next_definition<decltype(ibv_reg_mr_iova2)>("ibv_reg_mr_iova2");
  ++registration_count;
  pass(Call::registration);
  return real(pd, start, length, iova, access);
}

ibv_mr* ibv_reg_mr(ibv_pd* pd, void* start, size_t length, int access) {
  return ibv_reg_mr_iova2(pd, start, length, reinterpret_cast<uintptr_t>(start),
                          static_cast<unsigned>(access));
}

int ibv_dereg_mr(ibv_mr* mr) {
  static auto* const real = next_definition<decltype(ibv_dereg_mr)>("ibv_dereg_mr");
  pass(Call::deregistration);
  return real(mr);
}

}  // extern "C"
#pragma GCC visibility pop
