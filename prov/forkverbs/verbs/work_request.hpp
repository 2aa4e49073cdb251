// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

namespace forkverbs::verbs {

// A send, a read or a write, without its local bytes. Unlike ibv_send_wr, it can live in registers.
struct WorkRequest {
  ibv_wr_opcode opcode;
  unsigned flags = 0;
  uint64_t id = 0;
  // Immediate data in host order, or the key that a send invalidates.
  uint32_t immediate = 0;
  uint32_t remote_key = 0;
  uint64_t remote_address = 0;

  bool is_rdma() const noexcept {
    return opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_WRITE_WITH_IMM || opcode == IBV_WR_RDMA_READ;
  }
};

// The id of every request on a send queue is odd, and that of every receive is even. Completions that failed
// have no opcode to tell them apart by.
inline bool is_send(uint64_t id) noexcept {
  return (id & 1U) != 0;
}

inline ibv_sge part_at(const void* start, size_t length, uint32_t key) noexcept {
  return {reinterpret_cast<uintptr_t>(start), static_cast<uint32_t>(length), key};
}

}  // namespace forkverbs::verbs
