// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <array>
#include <memory>
#include <string>

#include "fabtests/benchmarks/meter.hpp"
#include "fabtests/common/failure.hpp"
#include "fabtests/common/memory.hpp"

namespace fabtests::bench {

enum Side { client, server };

inline Side other(Side side) {
  return side == client ? server : client;
}

inline constexpr size_t small_size = 64;
// The most operations of one kind in flight.
inline constexpr size_t window = 16;
inline constexpr size_t mebibyte = size_t{1} << 20;

// Two connected ends in one thread, each with its own completion queue. The meter counts only the calls
// into the library, with their arguments.
class Transport {
 public:
  virtual ~Transport() = default;

  // Buffers are parts of this.
  Slice memory(Side side) const { return {memory_[side].data(), memory_[side].size(), nullptr}; }
  Meter& meter() const { return meter_; }

  // Posts return false if the queue is full.
  virtual bool receive(Side side, Slice into) = 0;
  virtual bool send(Side side, Slice from) = 0;
  // A send from the client that owes no completion. Only libfabric and UCX have one.
  virtual bool inject(Slice /*from*/) { fail("this transport cannot inject"); }
  // Whether a message of this size goes by inject(), even if the traffic asks for a send.
  virtual bool prefers_inject(size_t /*size*/) const { return false; }
  // Returns the number of completions. Throws for one that failed.
  virtual size_t poll(Side side) = 0;

 protected:
  Transport(Meter& meter, size_t size, int sharing = MAP_PRIVATE)
      : meter_(meter), memory_{Mapping(size, sharing), Mapping(size, sharing)} {}

 private:
  Meter& meter_;
  std::array<Mapping, 2> memory_;
};

// A pair of RC queue pairs on the device that has `address`. Every send is signalled; small ones are inline.
std::unique_ptr<Transport> open_raw_verbs(Meter& meter, const std::string& address, size_t size);

}  // namespace fabtests::bench
