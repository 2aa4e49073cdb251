// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <span>

#include "fabtests/benchmarks/fabric_transport.hpp"
#include "fabtests/benchmarks/traffic.hpp"

namespace fabtests::bench {

// What a provider may register once it is warm.
enum class Registering {
  never,
  // Nothing either, since it must find the buffers in its cache.
  new_memory,
  freely,
};

// A kind of steady traffic. Each round moves `count` messages of `size` bytes, and checks them.
struct Pattern {
  const char* name;
  Setup setup;
  void (*round)(Traffic& traffic, size_t count, size_t size);
  size_t count;
  size_t size;
  // Enough to average out work that is done only for every 16th or 32nd message.
  size_t rounds;
  Registering registering = Registering::never;
};

// Those with the same setup are neighbours.
std::span<const Pattern> patterns();
const Pattern& find_pattern(const std::string& name);

// Throws unless the traffic goes through libfabric.
FabricTransport& fabric_of(const Traffic& traffic);

}  // namespace fabtests::bench
