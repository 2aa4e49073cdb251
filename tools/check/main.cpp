// SPDX-License-Identifier: BSD-2-Clause
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "config.h"
#include "tools/check/checks.hpp"

namespace {

constexpr const char* usage =
    "Usage: fi_forkverbs_check [--json]\n"
    "\n"
    "Says whether fork will work with RDMA on this machine, and what to do if not. Run it as the user,\n"
    "and in the environment, of the job. Its traffic stays on this host.\n"
    "\n"
    "  --json      print the findings as JSON\n"
    "  --help      print this text\n"
    "  --version   print the version\n"
    "\n"
    "Exits with 0 if all is well, 1 if there is a problem, and 2 for a wrong option.\n";

diagnosis::Report diagnose() {
  diagnosis::Report report;
  try {
    const auto direct_trials = diagnosis::try_direct_path();
    const auto provider = diagnosis::check_plugin(report);
    diagnosis::check_limits(report);
    if (diagnosis::check_devices(report) && provider) diagnosis::try_forking(report, *provider);
    diagnosis::report_direct_path(report, direct_trials);
  } catch (const std::exception& error) {
    report.problem("diagnosis", std::string{"stopped early: "} + error.what(),
                   "FI_LOG_LEVEL=warn may name the cause");
  }
  return report;
}

}  // namespace

int main(int count, char** arguments) {
  bool as_json = false;
  for (int i = 1; i < count; ++i) {
    const std::string_view option = arguments[i];
    if (option == "--help" || option == "-h") return std::fputs(usage, stdout) < 0;
    if (option == "--version") return std::puts("fi_forkverbs_check " PACKAGE_VERSION) < 0;
    if (option != "--json") {
      std::fprintf(stderr, "fi_forkverbs_check: unknown option '%s'; see --help\n", arguments[i]);
      return 2;
    }
    as_json = true;
  }
  // Both ends of the trial are on this host, and it is the NIC that is on trial.
  setenv("FI_FORKVERBS_SHM", "0", 1);
  const diagnosis::Report report = diagnose();
  as_json ? report.print_json() : report.print_text();
  return report.problems() == 0 ? 0 : 1;
}
