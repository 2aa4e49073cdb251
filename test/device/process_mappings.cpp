// SPDX-License-Identifier: BSD-2-Clause
// A child loses the provider's device mappings, and keeps those of any other library that uses verbs.
#include <infiniband/verbs.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <map>

#include "test/device/process_support.hpp"

namespace process_tests {
namespace {

// The length of each mapping, by its start.
using Mappings = std::map<char*, size_t>;

Mappings device_mappings() {
  Mappings found;
  std::ifstream maps{"/proc/self/maps"};
  for (std::string line; std::getline(maps, line);) {
    if (line.find("/dev/infiniband/uverbs") == std::string::npos) continue;
    size_t dash = 0;
    const uintptr_t start = std::stoul(line, &dash, 16);
    found[reinterpret_cast<char*>(start)] = std::stoul(line.substr(dash + 1), nullptr, 16) - start;
  }
  return found;
}

bool is_mapped(const Mappings::value_type& mapping) {
  return msync(mapping.first, mapping.second, MS_ASYNC) == 0;
}

// It never closes anything, and lasts as long as the test's process.
class OtherLibrary {
 public:
  OtherLibrary() {
    ibv_device** devices = ibv_get_device_list(nullptr);
    require(devices != nullptr && devices[0] != nullptr, "there is no device");
    context_ = ibv_open_device(devices[0]);
    require(context_ != nullptr, "ibv_open_device failed");
    ibv_free_device_list(devices);
  }

  void add_queue() {
    const Mappings before = device_mappings();
    require(ibv_create_cq(context_, 1, nullptr, nullptr, 0) != nullptr, "ibv_create_cq failed");
    const size_t known = mappings_.size();
    for (const auto& mapping : device_mappings()) {
      if (!before.contains(mapping.first)) mappings_.insert(mapping);
    }
    require(mappings_.size() > known, "this test needs a driver that maps its queues, as Soft-RoCE does");
  }

  const Mappings& mappings() const { return mappings_; }

  void check_in_child() const {
    const Mappings present = device_mappings();
    require(std::ranges::includes(present, mappings_), "the other library has lost a queue");
    require(present == mappings_, "a mapping of the provider's keeps the parent's device open");
  }

 private:
  ibv_context* context_;
  Mappings mappings_;
};

pid_t fork_without_handlers() noexcept {
  return static_cast<pid_t>(syscall(SYS_clone, SIGCHLD, nullptr, nullptr, nullptr, nullptr));
}

TEST(DeviceMappings, AnotherLibraryKeepsThoseThatItInherits) {
  in_new_process([] {
    OtherLibrary other;
    other.add_queue();
    const Domain domain{options_for(FI_EP_MSG)};
    std::optional<Pair> closed{domain};
    other.add_queue();
    Pair pair{domain};
    // These take addresses that were the provider's.
    closed.reset();
    for (int i = 0; i < 8; ++i) other.add_queue();

    for (const auto fork_call : {fork, fork_without_handlers}) {
      const auto check = [&](const Channel&) {
        // Without handlers, the provider learns of the fork at its next call.
        fi_close(&pair.client().get()->fid);
        other.check_in_child();
      };
      Child(check, fork_call).join();
    }
    exchange(pair.client(), pair.server(), 100, 1);
  });
}

TEST(DeviceMappings, AnEarlierChildHandlerKeepsItsNewOnesEvenAtOurAddresses) {
  in_new_process([] {
    static Mappings ours;
    static std::optional<OtherLibrary> other;
    pthread_atfork(nullptr, nullptr, [] {
      other.emplace();
      while (std::ranges::none_of(ours, is_mapped)) other->add_queue();
    });
    const Domain domain{options_for(FI_EP_RDM)};
    const Endpoint endpoint{domain};
    ours = device_mappings();
    require(!ours.empty(), "the provider has mapped no queue");
    // Some drivers keep their mappings from a child themselves.
    for (const auto& [start, length] : ours) check_errno(madvise(start, length, MADV_DONTFORK), "madvise");
    Child([&](const Channel&) { other->check_in_child(); }).join();
  });
}

TEST(DeviceMappings, ZeroPagesStandInForOursWhileTheyExist) {
  in_new_process([] {
    const Domain domain{options_for(FI_EP_MSG)};
    const Endpoint lasting{domain};
    const Mappings kept = device_mappings();
    std::optional<Endpoint> closed{domain};
    const Mappings all = device_mappings();
    require(!kept.empty() && all.size() > kept.size(), "the provider has mapped no queue");
    closed.reset();

    Mappings gone;
    const auto note_and_fork = [&] {
      std::ranges::remove_copy_if(all, std::inserter(gone, gone.end()), is_mapped);
      return fork();
    };
    const auto check = [&](const Channel&) {
      require(!gone.empty() && std::ranges::none_of(gone, is_mapped), "a closed queue has come back");
      require(device_mappings().empty(), "a mapping keeps the parent's device open");
      for (const auto& [start, length] : kept) {
        require(std::all_of(start, start + length, std::logical_not{}), "a queue is not zero pages");
      }
    };
    Child(check, note_and_fork).join();
  });
}

}  // namespace
}  // namespace process_tests
