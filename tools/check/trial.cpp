// SPDX-License-Identifier: BSD-2-Clause
#include <rdma/fi_ext_forkverbs.h>

#include <map>

#include "fabtests/common/connection.hpp"
#include "fabtests/common/process.hpp"
#include "tools/check/checks.hpp"

namespace diagnosis {
namespace {

using namespace fabtests;

// Long enough for the NIC to read it from where it lies.
constexpr size_t message_size = 200'000;

// A utility provider's fabric lacks our extension.
bool is_native(const Domain& domain) {
  void* extension = nullptr;
  return fi_open_ops(&domain.fabric()->fid, FI_FORKVERBS_OPS, 0, &extension, nullptr) == 0;
}

// The child sends on the endpoint that it inherited, or on a new one where that stays the parent's.
void fork_and_talk(const Domain& domain) {
  const bool inherits = domain.type() == FI_EP_RDM && is_native(domain);
  Pair pair{domain};
  exchange(pair.client(), pair.server(), message_size, 1);
  const Buffer inherited{domain, message_size};
  const Buffer received{domain, message_size};
  fill_pattern(inherited.slice(), 2);

  Child child{[&](const Channel&) {
    check_pattern(inherited.slice(), 2, "the child's copy of a registered buffer");
    if (inherits) {
      pair.client().set_partner(nullptr);
      // Under the alias, a child may transmit only once it has asked for its address.
      pair.client().name();
      pair.client().send(inherited.slice());
    } else {
      const Domain fresh{duplicate(domain.info())};
      Pair own{fresh};
      exchange(own.client(), own.server(), message_size, 3);
    }
  }};
  if (inherits) {
    pair.server().receive(received.slice());
    check_pattern(received.slice(), 2, "the child's message");
    // It waits to hear that the message was read.
    for (Deadline deadline; !child.finished(); deadline.pause("the child's end")) pair.server().progress();
  }
  child.join();
  exchange(pair.server(), pair.client(), message_size, 4);
}

// The best entry for each domain: RDM where there is one, since that shows the most.
std::map<std::string, Info> entries_by_domain(const std::string& provider) {
  std::map<std::string, Info> entries;
  for (const fi_ep_type type : {FI_EP_RDM, FI_EP_MSG}) {
    Info list;
    try {
      list = get_info({.provider = provider, .type = type});
    } catch (const Failure& failure) {
      if (failure.code() != FI_ENODATA) throw;
    }
    for (const fi_info* entry = list.get(); entry != nullptr; entry = entry->next) {
      entries.try_emplace(entry->domain_attr->name, duplicate(*entry));
    }
  }
  return entries;
}

}  // namespace

void try_forking(Report& report, const std::string& provider) {
  const auto entries = entries_by_domain(provider);
  if (entries.empty()) {
    report.problem(
        "fork", "the provider offers no endpoint",
        "install the NIC's user-space driver (ibverbs-providers), and give its interface an IP address; "
        "FI_LOG_LEVEL=info says which is missing");
  }
  for (const auto& [name, info] : entries) {
    const fi_info& entry = *info;
    const Outcome outcome = run_in_child([&] { fork_and_talk(Domain{duplicate(entry)}); });
    const std::string subject = name + " (" + type_name(entry.ep_attr->type) + "): ";
    if (outcome.ok()) {
      report.ok("fork", subject + "parent and child both moved checked data");
    } else {
      report.problem("fork", subject + outcome.describe(),
                     "cure any problem above; if there is none, FI_LOG_LEVEL=warn names the cause");
    }
  }
}

}  // namespace diagnosis
