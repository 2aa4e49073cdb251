// SPDX-License-Identifier: BSD-2-Clause
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "tools/check/checks.hpp"

namespace diagnosis {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code error;
  std::vector<fs::path> entries{fs::directory_iterator{folder, error}, {}};
  std::sort(entries.begin(), entries.end());
  return entries;
}

bool check_ports(Report& report, const std::vector<fs::path>& devices) {
  bool any_active = false;
  for (const fs::path& device : devices) {
    for (const fs::path& port : entries_of(device / "ports")) {
      // Such as "4: ACTIVE".
      const std::string state = first_line(port / "state");
      const std::string finding = device.filename().string() + " port " + port.filename().string() + " (" +
                                  first_line(port / "link_layer") + ") is " +
                                  state.substr(state.find(' ') + 1);
      const bool active = state.ends_with("ACTIVE");
      active ? report.ok("device", finding)
             : report.note("device", finding, "bring its link up, if it is meant to be used");
      any_active |= active;
    }
  }
  if (!any_active) {
    report.problem("device", "no port is active",
                   "check the cable and `ip link set INTERFACE up`; on InfiniBand, start a subnet manager");
  }
  return any_active;
}

bool check_access(Report& report) {
  std::vector<fs::path> files{"/dev/infiniband/rdma_cm"};
  for (const fs::path& entry : entries_of("/sys/class/infiniband_verbs")) {
    if (entry.filename().string().starts_with("uverbs"))
      files.push_back("/dev/infiniband" / entry.filename());
  }
  if (files.size() == 1) files.emplace_back("/dev/infiniband/uverbs0");

  // A container may have been given only some of the devices.
  const auto opens = [](const fs::path& file) { return access(file.c_str(), R_OK | W_OK) == 0; };
  if (opens(files[0]) && std::any_of(files.begin() + 1, files.end(), opens)) return true;
  const fs::path& closed = *std::find_if_not(files.begin(), files.end(), opens);
  const int error = errno;
  report.problem("device", closed.string() + ": " + std::strerror(error),
                 error == ENOENT ? "modprobe -a ib_uverbs rdma_ucm; in a container, pass /dev/infiniband in"
                                 : "install rdma-core's udev rules, which let every user open it");
  return false;
}

}  // namespace

bool check_devices(Report& report) {
  const std::vector<fs::path> devices = entries_of("/sys/class/infiniband");
  if (devices.empty()) {
    report.problem("device", "there is no RDMA device",
                   "load the NIC's RDMA driver, or make a software device with "
                   "`rdma link add rxe0 type rxe netdev INTERFACE`");
    return false;
  }
  const bool has_active_port = check_ports(report, devices);
  return check_access(report) && has_active_port;
}

}  // namespace diagnosis
