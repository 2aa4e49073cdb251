// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <dlfcn.h>

#include "test/device/memory_support.hpp"

namespace process_tests {

using namespace fabtests;
using memory_tests::options_for;

// The function that one of the test's own stands in front of.
template <class Function>
Function* next_definition(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

// Runs a test in a process that has not loaded the provider yet. So a fork handler that the test installs
// first runs after the provider's before a fork, and before the provider's in the child.
inline void in_new_process(const std::function<void()>& test) {
  const Outcome outcome = run_in_child(test, Deadline{2 * patience()});
  EXPECT_TRUE(outcome.ok()) << outcome.describe();
}

}  // namespace process_tests
