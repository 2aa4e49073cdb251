// SPDX-License-Identifier: BSD-2-Clause
#include <dlfcn.h>
#include <netdb.h>

#include "process/locks.hpp"
#include "provider/resolution.hpp"
#include "test/unit/discovery_fixture.hpp"

namespace {

bool fork_would_have_waited = false;

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library's names are reserved
int getaddrinfo(const char* node, const char* service, const addrinfo* hints, addrinfo** result) {
  fork_would_have_waited = forkverbs::process::holds_any_lock();
  return reinterpret_cast<decltype(&getaddrinfo)>(dlsym(RTLD_NEXT, "getaddrinfo"))(node, service, hints,
                                                                                   result);
}

namespace forkverbs::provider {
namespace {

TEST(Resolver, AForkWaitsForOurLookups) {
  ASSERT_TRUE(resolve("192.0.2.1", nullptr, open_hints(FI_SOURCE | FI_NUMERICHOST)));
  EXPECT_TRUE(fork_would_have_waited);
}

}  // namespace
}  // namespace forkverbs::provider
