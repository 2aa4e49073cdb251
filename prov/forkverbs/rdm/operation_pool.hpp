// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "rdm/link.hpp"

namespace forkverbs::rdm {

class Engine;

// Makes operations, and ends each exactly once.
class OperationPool {
 public:
  explicit OperationPool(Engine& engine) noexcept : engine_{engine} {}

  size_t size() const noexcept { return size_; }

  // These return null if memory has run out. A transmit then has its completion set aside.
  Operation* make_transmit(Peer& peer, Operation::Step step, void* context, uint64_t flags) noexcept;
  Operation* make_inbound(Link& link, uint32_t peer_id) noexcept;

  // Takes back an operation that has not been queued, and reports nothing.
  void withdraw(Operation& operation) noexcept;

  static void begin(Operation& operation, Link& link) noexcept {
    if (operation.link != nullptr) return;
    operation.link = &link;
    link.operations.push_back(operation);
  }

  // Gives it an id by which the peer can answer. False if memory has run out.
  [[nodiscard]] bool assign_id(Operation& operation, Link& link) noexcept;

  // Ends it, if it has nothing left to do. An inbound operation's last act is to become a reply.
  void settle(Operation& operation) noexcept {
    if (!operation.is_queued() && operation.awaits == Operation::Awaits::nothing && operation.posted == 0) {
      end(operation);
    }
  }

  // Ends the peer's right to read the message.
  static void end_windows(Operation& operation, std::optional<uint32_t> invalidated_key) noexcept;

  // Accounts for the oldest work request in the link's ring.
  void retire(Link& link, int error, int provider_error) noexcept;

  // Once the device has let go of the link.
  void fail_begun(Link& link) noexcept;

  // Fails the requests that have not begun. False if there were none.
  bool fail_waiting(Peer& peer, int error) noexcept;

  // False unless a request that has not begun has this context.
  bool cancel(Peer& peer, void* context) noexcept;

 private:
  Operation* make(Operation::Role role) noexcept;
  void end(Operation& operation) noexcept;
  void fail(Operation& operation, int error) noexcept;
  void destroy(Operation& operation) noexcept;

  Engine& engine_;
  Slab<Operation, 16> slab_;
  size_t size_ = 0;
};

}  // namespace forkverbs::rdm
