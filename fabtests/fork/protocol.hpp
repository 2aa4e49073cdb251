// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "fabtests/common/memory.hpp"

// What a case and the server say to each other. Each message is the provider's prefix, a Header and a
// patterned payload. Both hosts must have the same byte order.
namespace fabtests::fork_suite {

enum class Request : uint32_t {
  // Check the payload, and reply.
  echo,
  // First read `memory` over RDMA, and check that it has the pattern of `memory_seed`.
  read,
  // First write that pattern to `memory`.
  write,
};

struct Header {
  Request request = Request::echo;
  // In a reply: 0, FI_ECRC if the server saw wrong data, or the error of its RMA.
  int32_t error = 0;
  // Of the request's payload; the reply's has reply_seed() of it. No two requests share one.
  uint64_t seed = 0;
  // The whole reply, without the prefix.
  uint64_t reply_size = 0;
  // In a reply: the server's window.
  RemoteSlice memory;
  uint64_t memory_size = 0;
  uint64_t memory_seed = 0;
  // Connectionless endpoints only.
  Address reply_to;
};

constexpr uint64_t reply_seed(uint64_t seed) {
  return ~seed;
}

// Memory of the server's that anyone may read.
inline constexpr size_t window_size = size_t{32} << 10;
inline constexpr uint64_t window_seed = 0x77696e646f77;

// Without the prefix. It is past the size at which providers stop copying and let the NIC use the buffer.
inline size_t largest_message(const Domain& domain) {
  // Long enough that no device copies it.
  const size_t wanted = domain.type() == FI_EP_DGRAM ? 1024 : size_t{260} << 10;
  return std::min(wanted, domain.info().ep_attr->max_msg_size);
}

inline Slice header_of(const Domain& domain, Slice message) {
  return message.part(domain.prefix(), sizeof(Header));
}

inline Slice payload_of(const Domain& domain, Slice message) {
  const size_t start = domain.prefix() + sizeof(Header);
  return message.part(start, message.size - start);
}

// Messages are laid out as they are received, but a provider may want its prefix on that side only.
inline Slice as_sent(const Domain& domain, Slice message) {
  const size_t start = domain.prefix() - std::min(domain.prefix(), domain.send_prefix());
  return message.part(start, message.size - start);
}

}  // namespace fabtests::fork_suite
