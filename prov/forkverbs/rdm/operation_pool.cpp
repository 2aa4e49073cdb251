// SPDX-License-Identifier: BSD-2-Clause
#include "rdm/operation_pool.hpp"

#include "rdm/engine.hpp"

namespace forkverbs::rdm {

using Role = Operation::Role;

Operation* OperationPool::make(Role role) noexcept {
  Operation* operation = slab_.create();
  if (operation == nullptr) [[unlikely]]
    return nullptr;
  operation->role = role;
  ++size_;
  return operation;
}

Operation* OperationPool::make_transmit(Peer& peer, Operation::Step step, void* context,
                                        uint64_t flags) noexcept {
  if (!engine_.reporter.accept_transmit(flags)) return nullptr;
  Operation* operation = make(Role::transmit);
  if (operation == nullptr) {
    engine_.reporter.withdraw_transmit(flags);
    return nullptr;
  }
  operation->step = step;
  operation->context = context;
  operation->flags = flags;
  operation->peer = &peer;
  ++peer.transmits;
  return operation;
}

Operation* OperationPool::make_inbound(Link& link, uint32_t peer_id) noexcept {
  Operation* operation = make(Role::inbound);
  if (operation == nullptr) return nullptr;
  operation->peer_id = peer_id;
  begin(*operation, link);
  return operation;
}

void OperationPool::withdraw(Operation& operation) noexcept {
  if (operation.role == Role::transmit) engine_.reporter.withdraw_transmit(operation.flags);
  destroy(operation);
}

bool OperationPool::assign_id(Operation& operation, Link& link) noexcept {
  engine_.links.watch(link);
  if (operation.id != wire::no_id) return true;
  operation.id = link.awaiting.insert(operation).value_or(wire::no_id);
  if (operation.id == wire::no_id) return false;
  begin(operation, link);
  return true;
}

void OperationPool::retire(Link& link, int error, int provider_error) noexcept {
  const Posted posted = link.ring.pop();
  if (posted.flags != 0) {
    error == 0 ? engine_.reporter.transmit_succeeded(posted.context, posted.flags)
               : engine_.reporter.transmit_failed(posted.context, posted.flags, error, provider_error);
    return;
  }
  Operation* operation = posted.operation;
  if (BouncePool::Buffer* buffer = posted.buffer) {
    if (buffer->length != 0 && error == 0)
      scatter(operation->iov(), buffer->offset, buffer->data, buffer->length);
    engine_.bounce_pool.release(*buffer);
    --link.bounce_buffers;
  }
  if (operation == nullptr) return;
  --operation->posted;
  if (error != 0 && operation->error == 0) {
    operation->error = error;
    operation->provider_error = provider_error;
  }
  // One that left the queue of a closing link may not have sent everything.
  if (operation->offset == operation->length && operation->step != Operation::Step::notice)
    settle(*operation);
}

void OperationPool::end(Operation& operation) noexcept {
  if (operation.role == Role::transmit) {
    operation.error == 0 ? engine_.reporter.transmit_succeeded(operation.context, operation.flags)
                         : engine_.reporter.transmit_failed(operation.context, operation.flags,
                                                            operation.error, operation.provider_error);
  } else if (operation.role == Role::inbound) {
    engine_.receiver.finish(operation);
    Link& link = *operation.link;
    if (operation.peer_id != wire::no_id && operation.error == 0 && !link.is_closing()) {
      // The buffer is the application's again, though the reply may have to wait.
      operation.pins.release();
      operation.role = Role::reply;
      operation.step = Operation::Step::done;
      link.replies.push_back(operation);
      ++link.unsent_replies;
      return;
    }
  }
  destroy(operation);
}

void OperationPool::destroy(Operation& operation) noexcept {
  end_windows(operation, std::nullopt);
  if (operation.id != wire::no_id) operation.link->awaiting.erase(operation.id);
  if (operation.role == Role::transmit) --operation.peer->transmits;
  operation.payload.release(engine_.chunks);
  slab_.destroy(&operation);
  --size_;
}

void OperationPool::end_windows(Operation& operation, std::optional<uint32_t> invalidated_key) noexcept {
  while (operation.bound_windows != 0) {
    operation.link->windows.give_back(operation.windows[--operation.bound_windows], invalidated_key);
  }
}

void OperationPool::fail(Operation& operation, int error) noexcept {
  operation.leave_queue();
  if (operation.error == 0) operation.error = error;
  end(operation);
}

void OperationPool::fail_begun(Link& link) noexcept {
  while (!link.ring.empty()) retire(link, link.error, 0);
  while (!link.operations.empty()) fail(link.operations.front(), link.error);
}

bool OperationPool::fail_waiting(Peer& peer, int error) noexcept {
  const PeerRef kept{&peer};
  const bool had_any = !peer.requests.empty();
  while (!peer.requests.empty()) fail(peer.requests.front(), error);
  return had_any;
}

bool OperationPool::cancel(Peer& peer, void* context) noexcept {
  for (Operation& operation : peer.requests) {
    if (operation.link != nullptr || operation.context != context ||
        (operation.flags & core::no_context) != 0) {
      continue;
    }
    fail(operation, FI_ECANCELED);
    return true;
  }
  return false;
}

}  // namespace forkverbs::rdm
