// SPDX-License-Identifier: BSD-2-Clause
#include "rdm/transmit.hpp"

#include "rdm/atomic_ops.hpp"
#include "rdm/rdma.hpp"

namespace forkverbs::rdm {
namespace {

using Step = Operation::Step;

bool can_go_now(Engine& engine, const Peer& peer) noexcept {
  Link* link = peer.link;
  return link != nullptr && link->credits.can_spend() && peer.requests.empty() &&
         engine.links.make_room(*link);
}

// Nobody polls for a transmit that has no completion, so one left in a queue might never leave it.
// The caller tries again instead, and each try makes progress.
Status admit_unawaited(Engine& engine, Peer& peer) noexcept {
  constexpr Milliseconds error_lifetime = 5000;
  if (can_go_now(engine, peer) && !peer.link->is_held) return {};
  engine.progress();
  if (can_go_now(engine, peer)) return {};
  if (const int error = std::exchange(peer.error_for_retry, 0);
      error != 0 && coarse_now() - peer.error_time < error_lifetime) {
    return fail(error);
  }
  if (peer.link == nullptr || peer.link->state != Link::State::established) peer.has_turned_away = true;
  engine.connector.connect(peer);
  if (peer.link != nullptr) engine.links.watch(*peer.link);
  return fail(FI_EAGAIN);
}

Result<Operation*> admit(Engine& engine, size_t limit, fi_addr_t index, Step step, void* context,
                         uint64_t flags) noexcept {
  if ((flags & unsupported_flags) != 0) return fail(FI_EBADFLAGS);
  Peer* peer = engine.peers.known(index);
  if (peer == nullptr) FV_TRY_ASSIGN(peer, engine.peers.at(index));
  if (peer->transmits >= limit) {
    engine.progress();
    if (peer->transmits >= limit) return fail(FI_EAGAIN);
  }
  if (engine.fault() == 0 && !engine.reporter.is_awaited(flags)) FV_TRY(admit_unawaited(engine, *peer));
  if (engine.fault() != 0) return fail(engine.fault());
  Operation* operation = engine.operations.make_transmit(*peer, step, context, flags);
  if (operation == nullptr) return fail(FI_ENOMEM);
  return operation;
}

// Sends the operation on its way if `prepared`, and takes it back if not.
ssize_t launch(Engine& engine, Operation& operation, const Status& prepared) noexcept {
  if (!prepared) {
    engine.operations.withdraw(operation);
    return prepared.error();
  }
  Peer& peer = *operation.peer;
  peer.requests.push_back(operation);
  peer.link != nullptr ? engine.sender.pump(*peer.link) : engine.connector.connect(peer);
  return 0;
}

Result<size_t> checked_length(const core::Message& message) noexcept {
  if (message.iov.size() > max_parts || has_null_part(message.iov)) return fail(FI_EINVAL);
  const size_t length = total_length(message.iov);
  if (length > ((message.flags & FI_INJECT) != 0 ? max_inject : wire::max_message)) return fail(FI_EMSGSIZE);
  return length;
}

Status take_buffers(Engine& engine, Operation& operation, const core::Message& message, BufferUse use,
                    size_t worth_registering) noexcept {
  operation.data = message.data;
  FV_TRY(attach_buffers(engine, operation, message.iov, message.descriptors, use, worth_registering));
  if (operation.pins.has_missing()) {
    // The operation is on no list yet, so no other thread can reach it meanwhile.
    core::Domain& domain = engine.domain;
    FV_TRY(domain.unguarded([&] { return operation.pins.pin_missing(domain.cache(), operation.iov()); }));
    if (engine.fault() != 0) return fail(engine.fault());
    take_keys(operation);
  }
  if ((message.flags & FI_INJECT) == 0) return {};

  static_assert(max_inject <= Payload::chunk_bytes);
  if (!operation.payload.allocate(engine.chunks, operation.length)) return fail(FI_ENOMEM);
  gather(operation.payload.front(), message.iov, 0, operation.length);
  operation.parts[0] = {operation.payload.front(), operation.length};
  operation.part_count = 1;
  operation.keyed_parts = 0;
  return {};
}

// Lets the receiver read the message from where it lies. If a part has no key, the receiver asks for copies.
Status offer_buffers(Engine& engine, Operation& operation, const core::Message& message) noexcept {
  const auto fits_window = [](const iovec& part) { return part.iov_len <= Windows::max_length; };
  operation.uses_windows = engine.domain.pd().has_windows() && std::ranges::all_of(message.iov, fits_window);
  FV_TRY(take_buffers(engine, operation, message,
                      operation.uses_windows ? BufferUse::bind : BufferUse::expose, 1));
  for (size_t i = 0; i < operation.part_count; ++i) {
    if (!operation.has_key(i)) return {};
    const iovec& part = operation.parts[i];
    operation.ranges[i] = {reinterpret_cast<uintptr_t>(part.iov_base), part.iov_len,
                           operation.pins[i].get()->rkey};
  }
  operation.range_count = operation.part_count;
  return {};
}

// An atomic's buffers, in bytes.
struct AtomicBuffers {
  std::array<iovec, max_parts> parts;
  size_t count = 0;

  IovList iov() const noexcept { return {parts.data(), count}; }

  Status assign(const core::Atomic::Buffers& buffers, size_t element_size, size_t length) noexcept {
    if (buffers.parts.size() > max_parts) return fail(FI_EINVAL);
    for (const fi_ioc& part : buffers.parts) {
      if (part.count > length) return fail(FI_EINVAL);
      if (buffers.descriptors != nullptr && !is_usable(buffers.descriptors[count])) return fail(FI_EFAULT);
      parts[count++] = {part.addr, part.count * element_size};
    }
    return total_length(iov()) == length && !has_null_part(iov()) ? Status{} : fail(FI_EINVAL);
  }
};

Status take_operands(Engine& engine, Operation& operation, const core::Atomic& atomic,
                     size_t element_size) noexcept {
  AtomicBuffers operand;
  AtomicBuffers compare;
  AtomicBuffers result;
  if (atomic.op != FI_ATOMIC_READ) FV_TRY(operand.assign(atomic.operand, element_size, operation.length));
  if (atomic.form == core::Atomic::Form::compare)
    FV_TRY(compare.assign(atomic.compare, element_size, operation.length));
  if (atomic.form != core::Atomic::Form::write)
    FV_TRY(result.assign(atomic.result, element_size, operation.length));
  std::copy_n(result.parts.begin(), result.count, operation.parts.begin());
  operation.part_count = static_cast<uint8_t>(result.count);

  if (!operation.payload.allocate(engine.chunks, total_length(operand.iov()) + total_length(compare.iov()))) {
    return fail(FI_ENOMEM);
  }
  size_t offset = 0;
  for (const AtomicBuffers* buffers : {&operand, &compare}) {
    for (const iovec& part : buffers->iov()) {
      operation.payload.write(offset, {static_cast<const std::byte*>(part.iov_base), part.iov_len});
      offset += part.iov_len;
    }
  }
  return {};
}

// False if the message has to be queued instead.
bool send_inline(Engine& engine, const core::Message& message) noexcept {
  if (message.iov.size() != 1 || message.iov[0].iov_len > max_inject ||
      (message.flags & InlineMessage::excluded_flags) != 0) {
    return false;
  }
  Link* link = open_link(engine, message.peer);
  if (link == nullptr ||
      InlineMessage::head_length(message.flags) + message.iov[0].iov_len > link->inline_limit ||
      !engine.links.make_room(*link) || has_null_part(message.iov) || !is_usable(message.descriptor(0)) ||
      !engine.reporter.accept_transmit(message.flags)) {
    return false;
  }
  InlineMessage frame{engine, *link, message};
  const Posted posted{.context = message.context, .flags = message.flags};
  const bool signalled = engine.reporter.is_awaited(message.flags);
  if ((message.flags & FI_MORE) != 0) {
    engine.doorbell.hold(*link, frame.request(), posted, signalled);
  } else {
    engine.doorbell.post(*link, frame.request(), posted, signalled);
  }
  return true;
}

}  // namespace

ssize_t send_message(Engine& engine, size_t limit, const core::Message& message) noexcept {
  if (send_inline(engine, message)) return 0;
  const auto length = checked_length(message);
  if (!length) return length.error();
  const auto admitted = admit(engine, limit, message.peer, Step::message, message.context, message.flags);
  if (!admitted) return admitted.error();
  Operation& operation = **admitted;
  operation.subject = message.tag;
  operation.length = *length;
  return launch(engine, operation,
                *length > wire::max_eager_message
                    ? offer_buffers(engine, operation, message)
                    : take_buffers(engine, operation, message, BufferUse::read, SIZE_MAX));
}

ssize_t queue_rma(Engine& engine, size_t limit, const core::Rma& rma) noexcept {
  const core::Message& local = rma.local;
  const auto length = checked_length(local);
  if (!length) return length.error();
  size_t remote_length = 0;
  for (const fi_rma_iov& range : rma.remote) remote_length += std::min(range.len, wire::max_message);
  if (rma.remote.empty() || rma.remote.size() > wire::max_ranges || remote_length < *length)
    return -FI_EINVAL;

  if (local.iov.size() == 1 && rma.remote.size() == 1 && (local.flags & unsupported_flags) == 0) {
    Link* link = open_link(engine, local.peer);
    if (link != nullptr && post_whole(engine, *link, local, rma.remote[0])) return 0;
  }

  const bool writes = (local.flags & FI_WRITE) != 0;
  const auto admitted =
      admit(engine, limit, local.peer, writes ? Step::write : Step::read, local.context, local.flags);
  if (!admitted) return admitted.error();
  Operation& operation = **admitted;
  operation.subject = rma.remote[0].key;
  operation.length = *length;
  for (const fi_rma_iov& range : rma.remote)
    operation.ranges[operation.range_count++] = {range.addr, range.len, range.key};
  return launch(engine, operation,
                take_buffers(engine, operation, local, writes ? BufferUse::read : BufferUse::write,
                             wire::max_payload + 1));
}

ssize_t queue_atomic(Engine& engine, size_t limit, const core::Atomic& atomic) noexcept {
  const auto kind = static_cast<AtomicKind>(atomic.form);
  if (!is_valid_atomic(kind, atomic.op, atomic.datatype)) return -FI_EOPNOTSUPP;
  if (atomic.remote.empty() || atomic.remote.size() > wire::max_ranges) return -FI_EINVAL;
  const size_t element_size = datatype_size(atomic.datatype);
  size_t length = 0;
  for (const fi_rma_ioc& range : atomic.remote)
    length += std::min(range.count, wire::max_atomic + 1) * element_size;
  if (length > ((atomic.flags & FI_INJECT) != 0 ? max_inject : wire::max_atomic)) return -FI_EMSGSIZE;

  const auto admitted = admit(engine, limit, atomic.peer, Step::atomic, atomic.context, atomic.flags);
  if (!admitted) return admitted.error();
  Operation& operation = **admitted;
  operation.subject = wire::AtomicCode{static_cast<uint8_t>(kind), static_cast<uint8_t>(atomic.op),
                                       static_cast<uint8_t>(atomic.datatype)}
                          .pack();
  operation.data = atomic.data;
  operation.length = length;
  for (const fi_rma_ioc& range : atomic.remote) {
    operation.ranges[operation.range_count++] = {range.addr, range.count * element_size, range.key};
  }
  return launch(engine, operation, take_operands(engine, operation, atomic, element_size));
}

int query_atomic(fi_datatype datatype, fi_op op, fi_atomic_attr& attributes, uint64_t flags) noexcept {
  if ((flags & FI_TAGGED) != 0) return -FI_EOPNOTSUPP;
  if (flags != 0 && flags != FI_FETCH_ATOMIC && flags != FI_COMPARE_ATOMIC) return -FI_EBADFLAGS;
  const AtomicKind fetching = flags == FI_FETCH_ATOMIC ? AtomicKind::fetch : AtomicKind::compare;
  if (!is_valid_atomic(flags == 0 ? AtomicKind::write : fetching, op, datatype)) return -FI_EOPNOTSUPP;
  attributes.size = datatype_size(datatype);
  attributes.count = wire::max_atomic / attributes.size;
  return 0;
}

}  // namespace forkverbs::rdm
