// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/benchmarks/meter.hpp"

#include <glob.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <utility>

#include "fabtests/common/failure.hpp"

#if __has_include(<valgrind/callgrind.h>)
#include <valgrind/callgrind.h>
#endif

namespace fabtests::bench {

void Meter::enter() {
  if (!running_) return;
  ++calls_;
  open();
}

void Meter::leave() {
  if (running_) close();
}

void Meter::start() {
  running_ = true;
  if (overhead_ < 0) {
    // The first call may bind symbols.
    for (int pass = 0; pass < 2; ++pass) {
      count([] { return 0; });
      overhead_ = static_cast<double>(take("empty"));
    }
  }
  calls_ = 0;
}

double Meter::stop(const std::string& label) {
  running_ = false;
  return static_cast<double>(take(label)) - overhead_ * static_cast<double>(std::exchange(calls_, 0));
}

#ifdef CALLGRIND_TOGGLE_COLLECT
namespace {

class CallgrindMeter final : public Meter {
 public:
  explicit CallgrindMeter(std::string folder) : folder_(std::move(folder)) {
    require(RUNNING_ON_VALGRIND != 0, "this method needs callgrind: use scripts/bench");
  }

  void set_hurried(bool hurried) override {
    if (hurried) {
      CALLGRIND_STOP_INSTRUMENTATION;
    } else {
      CALLGRIND_START_INSTRUMENTATION;
    }
  }

 private:
  void open() override { CALLGRIND_TOGGLE_COLLECT; }
  void close() override { CALLGRIND_TOGGLE_COLLECT; }

  uint64_t take(const std::string& label) override {
    CALLGRIND_DUMP_STATS;
    const std::string profile = folder_ + "/" + label + ".callgrind";
    claim_dump(profile);
    const std::string prefix = "totals: ";
    std::ifstream lines(profile);
    for (std::string line; std::getline(lines, line);) {
      if (line.starts_with(prefix)) return std::stoull(line.substr(prefix.size()));
    }
    fail(profile + " has no total");
  }

  void claim_dump(const std::string& profile) const {
    const std::string pattern = folder_ + "/" + std::to_string(getpid()) + ".*";
    glob_t found{};
    const bool claimed = glob(pattern.c_str(), 0, nullptr, &found) == 0 && found.gl_pathc == 1 &&
                         std::rename(found.gl_pathv[0], profile.c_str()) == 0;
    globfree(&found);
    if (!claimed) fail("callgrind did not write one file " + pattern);
  }

  std::string folder_;
};

}  // namespace

std::unique_ptr<Meter> make_callgrind_meter(const std::string& folder) {
  return std::make_unique<CallgrindMeter>(folder);
}
#else
std::unique_ptr<Meter> make_callgrind_meter(const std::string& /*folder*/) {
  fail("this program was built without valgrind's headers: install valgrind, and build it again");
}
#endif

}  // namespace fabtests::bench
