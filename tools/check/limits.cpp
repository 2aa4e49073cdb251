// SPDX-License-Identifier: BSD-2-Clause
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>

#include "tools/check/checks.hpp"

namespace diagnosis {
namespace {

void check_foreign_tracking(Report& report) {
  std::string names;
  for (const char* name : {"RDMAV_FORK_SAFE", "IBV_FORK_SAFE", "RDMAV_HUGEPAGES_SAFE"}) {
    if (std::getenv(name) != nullptr) names += std::string{names.empty() ? "" : " "} + name;
  }
  if (names.empty()) return report.ok("RDMAV_FORK_SAFE", "not set, and not needed");
  report.note("RDMAV_FORK_SAFE", "set (" + names + "): forkverbs copes, but registration is slower",
              "unset " + names + ", unless another RDMA library in the process needs it");
}

void check_locked_memory(Report& report) {
  // Linux's default. It holds the buffers of a busy endpoint, with room to spare for the application's.
  constexpr rlim_t enough = rlim_t{8} << 20;
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  if (limit.rlim_cur == RLIM_INFINITY) return report.ok("locked memory", "unlimited");
  const std::string amount = std::to_string(limit.rlim_cur / 1024) + " KiB";
  if (limit.rlim_cur >= enough)
    return report.ok("locked memory", amount + "; messages that do not fit are copied");
  report.problem(
      "locked memory", amount + " is too little: forkverbs wants 8192 KiB or more",
      limit.rlim_max >= enough
          ? "ulimit -l hard"
          : "raise ulimit -l: set memlock in /etc/security/limits.conf, or LimitMEMLOCK=infinity for "
            "the service that starts jobs");
}

void check_mappings(Report& report) {
  constexpr long usual = 65530;
  const std::string limit = first_line("/proc/sys/vm/max_map_count");
  if (limit.empty()) return report.problem("mappings", "/proc cannot be read", "mount /proc");
  if (std::stol(limit) >= usual) return report.ok("mappings", "vm.max_map_count is " + limit);
  report.note("mappings", "vm.max_map_count is only " + limit + ", and a registration can take two",
              "sysctl vm.max_map_count=" + std::to_string(usual));
}

void check_huge_pages(Report& report) {
  std::string pools;
  std::error_code error;
  for (const auto& pool : std::filesystem::directory_iterator{"/sys/kernel/mm/hugepages", error}) {
    const std::string count = first_line(pool.path() / "nr_hugepages");
    const std::string name = pool.path().filename();
    if (count == "0") continue;
    pools += (pools.empty() ? "" : ", ") + first_line(pool.path() / "free_hugepages") + " of " + count +
             " free at " + name.substr(name.find('-') + 1);
  }
  report.ok("huge pages", pools.empty() ? "none reserved, and none needed" : pools);
}

void check_userfaultfd(Report& report) {
  // UFFD_USER_MODE_ONLY, which headers before Linux 5.11 lack.
  constexpr int user_mode_only = 1;
  auto fd = static_cast<int>(syscall(SYS_userfaultfd, O_CLOEXEC | user_mode_only));
  if (fd < 0 && errno == EINVAL) fd = static_cast<int>(syscall(SYS_userfaultfd, O_CLOEXEC));
  // As the provider asks.
  uffdio_api api{.api = UFFD_API,
                 .features = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP |
                             UFFD_FEATURE_PAGEFAULT_FLAG_WP};
  const int error = fd >= 0 && ioctl(fd, UFFDIO_API, &api) == 0 ? 0 : errno;
  if (fd >= 0) close(fd);
  if (error == 0) return report.ok("userfaultfd", "allowed, so registrations can be cached");
  report.note(
      "userfaultfd",
      std::string{"not available ("} + std::strerror(error) + "), so large messages are registered each time",
      error == EINVAL
          ? "use a kernel whose userfaultfd has write protection"
          : "allow it in the container's seccomp profile, or sysctl vm.unprivileged_userfaultfd=1");
}

}  // namespace

void check_limits(Report& report) {
  check_foreign_tracking(report);
  check_locked_memory(report);
  check_mappings(report);
  check_huge_pages(report);
  check_userfaultfd(report);
}

}  // namespace diagnosis
