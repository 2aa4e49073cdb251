// SPDX-License-Identifier: BSD-2-Clause

// Tries FI_FORKVERBS_MLX5_DIRECT=1 on each ConnectX. A missing barrier shows only now and then, so the trial
// goes round each queue many times, and checks every byte.
#include <rdma/fi_ext_forkverbs.h>
#include <sys/socket.h>

#include <array>
#include <set>

#include "fabtests/common/connection.hpp"
#include "fabtests/common/process.hpp"
#include "tools/check/checks.hpp"

namespace diagnosis {
namespace {

using namespace fabtests;

constexpr size_t window = 32;
constexpr size_t longest = 100'000;

bool is_connectx(const fi_info& entry) {
  const char* vendor = entry.nic != nullptr ? entry.nic->device_attr->vendor_id : nullptr;
  return vendor != nullptr && std::strtoul(vendor, nullptr, 16) == 0x2c9;
}

uint64_t direct_endpoints(const Domain& domain) {
  fi_forkverbs_ops* extension = nullptr;
  check(fi_open_ops(&domain.get()->fid, FI_FORKVERBS_OPS, 0, reinterpret_cast<void**>(&extension), nullptr),
        "fi_open_ops");
  fi_forkverbs_status status{.size = sizeof status};
  check(extension->query(&status), "query");
  return status.direct_endpoints;
}

// Mostly inline, and now and then of each other kind.
size_t size_of(uint64_t number) {
  constexpr std::array<size_t, 3> longer{3000, 20'000, longest};
  return number % 61 == 0 ? longer[number / 61 % longer.size()] : number % 300;
}

void stream(Endpoint& from, Endpoint& to, uint64_t count) {
  const Buffer out{from.domain(), window * longest};
  const Buffer in{to.domain(), window * longest};
  for (uint64_t first = 0; first < count; first += window) {
    std::array<Operation, window> sends;
    std::array<Operation, window> receives;
    const auto slice = [&](const Buffer& buffer, size_t i) {
      return buffer.slice(i * longest, size_of(first + i));
    };
    for (size_t i = 0; i < window; ++i) {
      fill_pattern(slice(out, i), first + i);
      to.post_receive(receives[i], slice(in, i));
      from.post_send(sends[i], slice(out, i));
    }
    for (size_t i = 0; i < window; ++i) {
      to.complete(receives[i], "a receive");
      from.complete(sends[i], "a send");
      check_pattern(slice(in, i), first + i, "a message");
    }
  }
}

void try_on(const fi_info& entry) {
  const Domain domain{duplicate(entry)};
  const uint64_t before = direct_endpoints(domain);
  Pair pair{domain};
  require(direct_endpoints(domain) == before + 2, "the device or its driver does not allow it");
  stream(pair.client(), pair.server(), 20'000);
  Child{[&](const Channel&) {
    Pair own{domain};
    stream(own.client(), own.server(), 1000);
  }}.join();
  stream(pair.server(), pair.client(), 1000);
}

}  // namespace

std::vector<DirectTrial> try_direct_path() {
  // The plugin reads its settings as it loads.
  Child tester{[](const Channel& parent) {
    setenv("FI_FORKVERBS_MLX5_DIRECT", "1", 1);
    setenv("FI_FORKVERBS_SHM", "0", 1);
    const Info entries = get_info({.provider = "forkverbs", .type = FI_EP_RDM});
    std::set<std::string> tried;
    for (const fi_info* entry = entries.get(); entry != nullptr; entry = entry->next) {
      if (!is_connectx(*entry) || !tried.insert(entry->domain_attr->name).second) continue;
      const Outcome outcome = run_in_child([&] { try_on(*entry); }, Deadline{120});
      DirectTrial trial{.passed = outcome.ok()};
      std::snprintf(trial.device.data(), trial.device.size(), "%s", entry->domain_attr->name);
      std::snprintf(trial.outcome.data(), trial.outcome.size(), "%s", outcome.describe().c_str());
      parent.send(trial);
    }
  }};
  std::vector<DirectTrial> trials;
  // It closes the channel when it has finished, or has found no provider, which other checks explain.
  for (DirectTrial trial; recv(tester.channel().fd(), &trial, sizeof trial, MSG_WAITALL) == sizeof trial;)
    trials.push_back(trial);
  return trials;
}

void report_direct_path(Report& report, const std::vector<DirectTrial>& trials) {
  const bool is_on = variable("FI_FORKVERBS_MLX5_DIRECT") == "1";
  for (const DirectTrial& trial : trials) {
    const std::string subject = std::string{trial.device.data()} + ": the direct mlx5 path ";
    const std::string passed = subject + "moved checked data, in a child too";
    const std::string failed = subject + "failed its trial: " + trial.outcome.data();
    if (trial.passed && is_on) report.ok("direct", passed);
    if (trial.passed && !is_on) report.note("direct", passed, "set FI_FORKVERBS_MLX5_DIRECT=1 to use it");
    if (!trial.passed && is_on) report.problem("direct", failed, "unset FI_FORKVERBS_MLX5_DIRECT");
    if (!trial.passed && !is_on) report.note("direct", failed, "leave FI_FORKVERBS_MLX5_DIRECT unset");
  }
}

}  // namespace diagnosis
