// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "protocol/native/atomic.hpp"
#include "protocol/native/rma.hpp"
#include "protocol/rxm/packets.hpp"

// RMA and atomics in ofi_rxm's protocol. A read or a write is the NIC's own, with the lower half of the key,
// and CQ data is immediate data. The target's processor applies an atomic, as in the native protocol.
namespace forkverbs::protocol::rxm {

class RemoteAccess {
 public:
  RemoteAccess(native::Operations& operations, native::Replies& replies, native::Atomics& atomics,
               Memory& memory) noexcept
      : operations_{operations}, replies_{replies}, atomics_{atomics}, memory_{memory} {}

  // As fi_query_atomic, for a peer of either protocol.
  static int query(fi_datatype datatype, fi_op op, fi_atomic_attr& attributes, uint64_t flags) noexcept;

  // One buffer and one range in a single request, with no operation. False if it needs more, or has to wait.
  static bool post_whole(Connection& connection, const core::Message& local, const fi_rma_iov& remote,
                         transport::Cookie cookie, const transport::SendOptions& options) noexcept;
  bool advance(Connection& connection, native::RmaOperation& rma) noexcept;
  bool advance(Connection& connection, native::AtomicOperation& atomic) noexcept;
  Outcome on_atomic_reply(Connection& connection, const Header& header, Bytes body) noexcept;

  Outcome on_atomic(Connection& connection, const Header& header, Bytes body) noexcept;
  bool advance(Connection& connection, native::Reply& reply) noexcept;

 private:
  native::Operations& operations_;
  native::Replies& replies_;
  native::Atomics& atomics_;
  Memory& memory_;
};

}  // namespace forkverbs::protocol::rxm
