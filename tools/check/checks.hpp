// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <array>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <string>
#include <vector>

#include "fabtests/common/options.hpp"
#include "tools/check/report.hpp"

namespace diagnosis {

// Returns the name that the plugin answers to: "forkverbs", or "verbs" for the alias.
std::optional<std::string> check_plugin(Report& report);

void check_limits(Report& report);

// False if there is no device that could be used.
bool check_devices(Report& report);

// Forks on each device, and moves checked data in both processes.
void try_forking(Report& report, const std::string& provider);

// How the direct mlx5 path did on one device.
struct DirectTrial {
  bool passed = false;
  std::array<char, 64> device{};
  std::array<char, 256> outcome{};
};

// Call it before this process has loaded the plugin.
std::vector<DirectTrial> try_direct_path();
void report_direct_path(Report& report, const std::vector<DirectTrial>& trials);

// Empty if the file cannot be read.
inline std::string first_line(const std::string& path) {
  std::string line;
  std::ifstream file{path};
  std::getline(file, line);
  return line;
}

// Empty if it is not set.
inline std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace diagnosis
