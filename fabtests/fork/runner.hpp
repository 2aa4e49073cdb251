// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <string>
#include <vector>

#include "fabtests/common/process.hpp"
#include "fabtests/fork/case.hpp"
#include "fabtests/fork/report.hpp"

namespace fabtests::fork_suite {

std::vector<Case> all_cases();

// Runs each case in a process group of its own. The runner has loaded libfabric but never calls it, so a
// case needs no exec and still is the first process to open the device.
class Runner {
 public:
  // `arguments` are the program's own, for a case that must start it again with another environment.
  Runner(Context context, double time_limit, std::vector<std::string> arguments);

  Result run(const Case& selected, const Address& server) const;

 private:
  [[noreturn]] void restart(const Case& selected, const Channel& channel) const;

  Context context_;
  double time_limit_;
  std::vector<std::string> arguments_;
};

// A case's side of the runner. A restarted program finds the channel's descriptor in this variable.
inline constexpr const char* channel_variable = "FI_FORK_SUITE_CHANNEL";
void run_assigned_case(Context context, const Channel& channel);

}  // namespace fabtests::fork_suite
