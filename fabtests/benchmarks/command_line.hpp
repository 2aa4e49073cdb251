// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "fabtests/benchmarks/session.hpp"

namespace fabtests::bench {

// Runs the scenarios that the arguments name, and returns the exit status.
int run_command_line(int argc, char** argv, const Session::Open& open);

}  // namespace fabtests::bench
