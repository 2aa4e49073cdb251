// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <atomic>
#include <vector>

#include "fabtests/benchmarks/meter.hpp"
#include "fabtests/common/memory.hpp"
#include "fabtests/common/process.hpp"

namespace fabtests::bench {

// A meter whose counting is done by a child process, which follows the calling thread with ptrace.
class TracingMeter : public Meter {
 protected:
  static constexpr size_t path_length = 256;

  // In memory that both processes see.
  struct Notes {
    std::atomic<bool> counting;
    std::atomic<bool> hurried;
    std::atomic<uint64_t> total;
    std::atomic<uint64_t> writes;
    std::atomic<uint64_t> last_call;
    std::atomic<uintptr_t> path[path_length];
  };

  // Deals with one stop, and resumes the thread.
  using Handler = void (*)(pid_t thread, int signal, Notes& notes);

  explicit TracingMeter(Handler handler);
  Notes& notes() const { return *reinterpret_cast<Notes*>(shared_.data()); }

 private:
  uint64_t take(const std::string& /*label*/) override { return notes().total.exchange(0); }

  Mapping shared_{sizeof(Notes), MAP_SHARED};
  Child tracer_;
};

// Instructions, by single-stepping. It is slow, but unlike valgrind it leaves userfaultfd working.
class StepMeter final : public TracingMeter {
 public:
  // With `path_only`, a call is followed for its first few instructions and its total means nothing.
  explicit StepMeter(bool path_only = false);

  // The addresses of the first instructions of the latest measurement.
  std::vector<uintptr_t> path() const;

 private:
  template <bool path_only>
  static void on_stop(pid_t thread, int signal, Notes& notes);
  void open() override;
  void close() override;
};

// System calls other than write(), which is how Soft-RoCE's driver rings its doorbell.
class SystemCallMeter final : public TracingMeter {
 public:
  SystemCallMeter() : TracingMeter(on_stop) {}

  // It begins hurried, and sees nothing until told otherwise.
  void set_hurried(bool hurried) override;
  std::string figure_suffix() const override { return "-calls"; }

  // Returns the number of writes, and clears it.
  uint64_t take_writes() { return notes().writes.exchange(0); }
  // The number of the last call that was counted.
  uint64_t last_call() const { return notes().last_call; }

 private:
  static void on_stop(pid_t thread, int signal, Notes& notes);
  void open() override { notes().counting = true; }
  void close() override { notes().counting = false; }
};

}  // namespace fabtests::bench
