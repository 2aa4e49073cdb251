// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/benchmarks/meter.hpp"

#include <glob.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <sstream>
#include <utility>
#include <vector>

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

// The size of the data cache that scripts/bench has callgrind simulate. No message fills a set of it.
constexpr size_t cache_size = size_t{128} << 10;
constexpr size_t line_size = 64;

// Each event's total, and as "copies" the instructions of the calls to memcpy and memmove.
std::map<std::string, double> read_totals(const std::string& profile) {
  std::map<std::string, double> totals;
  std::istringstream events;
  bool calls_copy = false;
  std::ifstream lines(profile);
  for (std::string line, word; std::getline(lines, line);) {
    if (line.starts_with("cfn=")) {
      calls_copy = line.starts_with("cfn=__memcpy") || line.starts_with("cfn=__memmove");
    } else if (line.starts_with("calls=") && calls_copy) {
      // The next line has the call's address and line number, and then its cost.
      double instructions = 0;
      lines >> word >> word >> instructions;
      totals["copies"] += instructions;
    } else if (line.starts_with("events:")) {
      events.str(line.substr(line.find(' ')));
    } else if (line.starts_with("totals:")) {
      // Zeroes at the end are left out.
      for (std::istringstream values(line.substr(line.find(' '))); events >> word;) values >> totals[word];
    }
  }
  return totals;
}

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

  void flush_cache() override {
    if (!is_running()) return;
    for (size_t i = 0; i < ballast_.size(); i += line_size) static_cast<volatile char&>(ballast_[i]) = 0;
  }

 private:
  void open() override { CALLGRIND_TOGGLE_COLLECT; }
  void close() override { CALLGRIND_TOGGLE_COLLECT; }

  uint64_t take(const std::string& label) override {
    CALLGRIND_DUMP_STATS;
    const std::string profile = folder_ + "/" + label + ".callgrind";
    claim_dump(profile);
    std::map<std::string, double> totals = read_totals(profile);
    require(totals.contains("Ir"), "callgrind wrote no total");
    details_ = {{"copies", totals["copies"]}};
    if (totals.contains("Ge")) details_["locked"] = totals["Ge"];
    if (totals.contains("D1mr")) details_["lines"] = totals["D1mr"] + totals["D1mw"];
    return static_cast<uint64_t>(totals["Ir"]);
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
  std::vector<char> ballast_ = std::vector<char>(cache_size);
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
