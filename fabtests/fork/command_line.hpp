// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <string>
#include <vector>

#include "fabtests/fork/case.hpp"

namespace fabtests::fork_suite {

struct CommandLine {
  enum class Action { run, serve, list, help };

  Action action = Action::run;
  Context context;
  // The selected cases that apply to the endpoint type.
  std::vector<Case> cases;
  long time_limit = 90;
  std::string junit;
  // Empty when the server is to run on this host.
  std::string server_host;
  std::string port = "47593";
};

// Throws for anything that it does not understand.
CommandLine parse_command_line(int argc, char** argv);
void print_help();

}  // namespace fabtests::fork_suite
