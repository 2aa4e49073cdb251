// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "protocol/native/reply.hpp"
#include "protocol/native/transfer.hpp"

// Reads and writes, which the transport does alone. The target's process takes part only to give the key
// of a region that it inherited, and to hear a notice if the access has CQ data or it counts accesses.
namespace forkverbs::protocol::native {

struct RmaOperation : Transmit {
  static constexpr Kind own_kind = Kind::rma;
  enum class State : uint8_t {
    transferring,
    awaiting_key,
    awaiting_reads,
    notifying,
    awaiting_reply,
    done
  } state = State::transferring;
  // The first ranges, whose keys are the transport's own by now.
  size_t resolved = 0;
  uint64_t data;
  Transfer transfer;
};

class Rma {
 public:
  Rma(Operations& operations, Replies& replies, Memory& memory) noexcept
      : operations_{operations}, replies_{replies}, memory_{memory} {}
  void become_target() noexcept { is_target_ = true; }

  // One buffer and one range in a single request, with no operation. False if it needs more, or has to wait.
  [[gnu::always_inline]] static bool post_whole(Connection& connection, const core::Message& local,
                                                const fi_rma_iov& remote, bool signalled) noexcept;
  // Other threads may run meanwhile.
  Result<Transmit*> create(Peer& peer, const core::Rma& rma, size_t length) noexcept;
  bool advance(Connection& connection, RmaOperation& rma) noexcept;
  static void on_sent(RmaOperation& rma) noexcept;
  Outcome on_reply(RmaOperation& rma, int error, Bytes payload) noexcept;

  Outcome on_notice(Connection& connection, uint8_t flags, Bytes body) noexcept;
  Outcome on_key_query(Connection& connection, Bytes body) noexcept;

 private:
  // Whether the very process that we talk to made the key, so that the transport's key inside it is good.
  static bool is_fresh(const Connection& connection, uint64_t key) noexcept {
    const uint16_t generation = connection.peer_hello().key_generation;
    return core::LastingKey::generation(key) == generation && generation != core::LastingKey::last_generation;
  }

  static bool owes_notice(const Connection& connection, uint64_t flags) noexcept {
    return (flags & FI_REMOTE_CQ_DATA) != 0 || (connection.peer_hello().flags & wire::wants_rma_notices) != 0;
  }

  static transport::Use use_of(uint64_t flags) noexcept {
    return (flags & FI_WRITE) != 0 ? transport::Use::read : transport::Use::write;
  }

  static bool resolve_keys(Connection& connection, RmaOperation& rma) noexcept;
  bool send_notice(Connection& connection, RmaOperation& rma) noexcept;

  Operations& operations_;
  Replies& replies_;
  Memory& memory_;
  bool is_target_ = false;
};

inline bool Rma::post_whole(Connection& connection, const core::Message& local, const fi_rma_iov& remote,
                            bool signalled) noexcept {
  if (!is_fresh(connection, remote.key) || owes_notice(connection, local.flags)) return false;
  transport::Rdma rdma{(local.flags & FI_WRITE) != 0, local.iov[0], std::nullopt, remote.addr,
                       core::LastingKey::hardware_key(remote.key)};
  if ((local.flags & FI_INJECT) == 0)
    rdma.local_key = Memory::key_of(local.descriptor(0), rdma.local, use_of(local.flags));
  Channel& channel = connection.channel();
  return channel.takes_whole(rdma) && channel.rdma(rdma, {local.context, local.flags}, {signalled});
}

}  // namespace forkverbs::protocol::native
