// SPDX-License-Identifier: BSD-2-Clause
#include "test/faults/shortage.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "fabtests/common/failure.hpp"
#include "fabtests/fork/probes.hpp"
#include "test/faults/failing_calls.hpp"

namespace faults {
namespace {

using namespace fabtests;

template <Calls calls>
void fail_after(size_t amount) {
  fail_nth(calls, amount + 1);
}

template <int resource>
struct Limit {
  static inline rlimit usual;

  static void lower_to(size_t value) {
    check_errno(getrlimit(resource, &usual), "getrlimit");
    const rlimit lower{value, usual.rlim_max};
    check_errno(setrlimit(resource, &lower), "setrlimit");
  }
  static bool restore() {
    check_errno(setrlimit(resource, &usual), "setrlimit");
    return false;
  }
};

// The limit is on numbers, and there are gaps among those in use.
void limit_descriptors(size_t amount) {
  int limit = 0;
  for (size_t free = 0; free < amount || fcntl(limit, F_GETFD) != -1; ++limit)
    free += fcntl(limit, F_GETFD) == -1 ? 1 : 0;
  Limit<RLIMIT_NOFILE>::lower_to(limit);
}

void limit_locked_memory(size_t amount) {
  constexpr size_t unit = size_t{128} << 10;
  require(geteuid() != 0, "root may lock any amount of memory: run as another user");
  Limit<RLIMIT_MEMLOCK>::lower_to(fork_suite::pinned_bytes() + amount * unit);
}

// One reservation, cut into as many mappings as vm.max_map_count allows.
class Confetti {
 public:
  static void scatter(size_t amount) {
    start_ = static_cast<char*>(
        mmap(nullptr, size(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    require(start_ != MAP_FAILED, "mmap");
    size_t cuts = 0;
    while (cuts < most_cuts && mprotect(piece(cuts), getpagesize(), PROT_READ) == 0) ++cuts;
    require(cuts < most_cuts, "vm.max_map_count is too high for this test");
    for (holes_ = 0; holes_ < amount; ++holes_) munmap(piece(holes_), getpagesize());
  }
  // What others have mapped in the holes must stay, so the pieces around those go one by one.
  static bool sweep_up() {
    for (size_t i = 0; i < holes_; ++i) munmap(piece(i) - getpagesize(), getpagesize());
    char* rest = piece(holes_) - getpagesize();
    munmap(rest, start_ + size() - rest);
    return false;
  }

 private:
  static constexpr size_t most_cuts = 65536;

  static size_t size() { return (2 * most_cuts + 1) * getpagesize(); }
  static char* piece(size_t i) { return start_ + (2 * i + 1) * getpagesize(); }

  static inline char* start_ = nullptr;
  static inline size_t holes_ = 0;
};

}  // namespace

std::vector<Shortage> shortages() {
  std::vector<Shortage> all{{"calls", fail_after<Calls::rdma_core>, stop_failing},
                            {"descriptors", limit_descriptors, Limit<RLIMIT_NOFILE>::restore},
                            {"locked-memory", limit_locked_memory, Limit<RLIMIT_MEMLOCK>::restore}};
  // A sanitizer gives up when it cannot map.
  if (can_fail(Calls::allocations)) {
    all.push_back({"allocations", fail_after<Calls::allocations>, stop_failing});
    all.push_back({"heap", [](size_t amount) { fail_allocations_from(amount + 1); }, stop_failing});
    all.push_back({"mappings", Confetti::scatter, Confetti::sweep_up});
  }
  return all;
}

}  // namespace faults
