// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <span>

#include "fabtests/benchmarks/fabric_transport.hpp"
#include "fabtests/benchmarks/traffic.hpp"

namespace fabtests::bench {

// A kind of steady traffic. Each round moves `count` messages of `size` bytes, and checks them.
struct Pattern {
  const char* name;
  Setup setup;
  void (*round)(Traffic& traffic, size_t count, size_t size);
  size_t count;
  size_t size;
  // Enough to average out work that is done only for every 16th or 32nd message.
  size_t rounds;
  // Whether the provider must find the buffers in its registration cache.
  bool uses_cache = false;
};

// Those with the same setup are neighbours.
std::span<const Pattern> patterns();
const Pattern& find_pattern(const std::string& name);

// Throws unless the traffic goes through libfabric.
FabricTransport& fabric_of(const Traffic& traffic);

}  // namespace fabtests::bench
