// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/benchmarks/tracer.hpp"

#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "fabtests/benchmarks/stopped_clock.hpp"
#include "fabtests/common/failure.hpp"

namespace fabtests::bench {
namespace {

// Opens and closes a counted call. Its default action is to do nothing.
constexpr int marker = SIGURG;
constexpr int system_call_stop = SIGTRAP | 0x80;

void send_marker() {
  syscall(SYS_tkill, gettid(), marker);
}

void resume(__ptrace_request how, pid_t thread, long signal) {
  check_errno(ptrace(how, thread, nullptr, signal), "ptrace");
}

}  // namespace

TracingMeter::TracingMeter(Handler handler)
    : tracer_([this, handler, thread = gettid()](const Channel& channel) {
        channel.await();
        check_errno(ptrace(PTRACE_SEIZE, thread, nullptr, long{PTRACE_O_TRACESYSGOOD}),
                    "attaching with ptrace");
        channel.notify();
        int status = 0;
        while (waitpid(thread, &status, __WALL) == thread && WIFSTOPPED(status)) {
          handler(thread, WSTOPSIG(status), notes());
        }
      }) {
  // For Yama. It fails harmlessly where there is none.
  prctl(PR_SET_PTRACER, tracer_.pid());
  tracer_.channel().notify();
  try {
    tracer_.channel().await();
  } catch (const Failure&) {
    tracer_.join("the tracer");
    throw;
  }
}

StepMeter::StepMeter(bool path_only) : TracingMeter(path_only ? on_stop<true> : on_stop<false>) {
  avoid_vdso();
}

template <bool path_only>
void StepMeter::on_stop(pid_t thread, int signal, Notes& notes) {
  if (signal == marker) notes.counting = !notes.counting;
  if (signal == SIGTRAP) {
    const uint64_t step = notes.total++;
    siginfo_t trap{};
    if (path_only && step < path_length && ptrace(PTRACE_GETSIGINFO, thread, nullptr, &trap) == 0) {
      notes.path[step] = reinterpret_cast<uintptr_t>(trap.si_addr);
    }
  }
  const bool steps = notes.counting && (!path_only || notes.total < path_length);
  resume(steps ? PTRACE_SINGLESTEP : PTRACE_CONT, thread, signal == marker || signal == SIGTRAP ? 0 : signal);
}

void StepMeter::open() {
  send_marker();
}

void StepMeter::close() {
  send_marker();
}

std::vector<uintptr_t> StepMeter::path() const {
  return {std::begin(notes().path), std::end(notes().path)};
}

// The marker makes the tracer look.
void SystemCallMeter::set_hurried(bool hurried) {
  notes().hurried = hurried;
  send_marker();
}

void SystemCallMeter::on_stop(pid_t thread, int signal, Notes& notes) {
  __ptrace_syscall_info call{};
  if (signal == system_call_stop && notes.counting) {
    check_errno(ptrace(PTRACE_GET_SYSCALL_INFO, thread, sizeof call, &call), "ptrace");
  }
  if (call.op == PTRACE_SYSCALL_INFO_ENTRY && call.entry.nr == SYS_write) {
    ++notes.writes;
  } else if (call.op == PTRACE_SYSCALL_INFO_ENTRY) {
    ++notes.total;
    notes.last_call = call.entry.nr;
  }
  resume(notes.hurried ? PTRACE_CONT : PTRACE_SYSCALL, thread,
         signal == system_call_stop || signal == marker ? 0 : signal);
}

}  // namespace fabtests::bench
