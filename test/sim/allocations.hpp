// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <cstddef>
#include <utility>

// The simulation's own operator new, which counts blocks and fails on request.
namespace sim::allocations {

inline size_t live = 0;
// The provider's next allocations succeed so many times, and then fail so many times.
inline unsigned successes_left = 0;
inline unsigned failures_left = 0;
inline bool are_the_providers = false;

// Says whose allocations are made in a scope.
template <bool is_provider>
class Scope {
 public:
  Scope() = default;
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope() { are_the_providers = before_; }

 private:
  bool before_ = std::exchange(are_the_providers, is_provider);
};
using ByProvider = Scope<true>;
using BySimulation = Scope<false>;

}  // namespace sim::allocations
