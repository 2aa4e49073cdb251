// SPDX-License-Identifier: BSD-2-Clause
#include "protocol/native/rma.hpp"

namespace forkverbs::protocol::native {
namespace {

using core::LastingKey;
using State = RmaOperation::State;

}  // namespace

// The initiator.

Result<RmaOperation*> Rma::create(Peer& peer, const core::Rma& request, size_t length) noexcept {
  const core::Message& local = request.local;
  const size_t copied = size_of_copy(local.flags, length);
  auto* rma = operations_.create_transmit<RmaOperation>(peer, local.context, local.flags, copied);
  if (rma == nullptr) return fail(FI_ENOMEM);
  rma->data = local.data;
  Transfer& transfer = rma->transfer;
  transfer.length = length;
  for (const fi_rma_iov& range : request.remote)
    transfer.ranges[transfer.range_count++] = {range.addr, range.len, range.key};
  const iovec copy = copy_message(*rma, local.iov);
  const Status status =
      memory_.prepare(transfer.buffers, copied != 0 ? IovList{&copy, 1} : local.iov,
                      copied != 0 ? nullptr : local.descriptors, use_of(local.flags), length);
  if (status) return rma;
  operations_.withdraw(*rma);
  return fail(status.error());
}

// Swaps each lasting key for the transport's. False while the peer has to be asked.
bool Rma::resolve_keys(Connection& connection, RmaOperation& rma) noexcept {
  const auto& known = connection.inherited_keys();
  for (; rma.resolved < rma.transfer.range_count && rma.transfer.length != 0; ++rma.resolved) {
    wire::Range& range = rma.transfer.ranges[rma.resolved];
    if (range.length == 0 || is_fresh(connection, range.key)) {
      range.key = LastingKey::hardware_key(range.key);
    } else if (const auto found = known.find(range.key); found != known.end()) {
      range.key = found->second;
    } else {
      if (connection.ask(rma, wire::KeyQuery{range.key})) rma.state = State::awaiting_key;
      return false;
    }
  }
  return true;
}

// It stays at the head of its queue until its notice has gone, so that later requests keep their order.
bool Rma::advance(Connection& connection, RmaOperation& rma) noexcept {
  if (rma.state == State::transferring) {
    // Its keys are this connection's, so it cannot move to another.
    connection.begin(rma);
    const bool writes = (rma.flags & FI_WRITE) != 0;
    if (!resolve_keys(connection, rma) || !rma.transfer.post(connection, rma, writes)) return false;
    if (!owes_notice(connection, rma.flags)) {
      operations_.finish(rma);
      return true;
    }
    // A frame can overtake a read, and the peer may reuse its memory as soon as it has the notice.
    rma.state = writes ? State::notifying : State::awaiting_reads;
  }
  return rma.state == State::notifying && send_notice(connection, rma);
}

void Rma::on_sent(RmaOperation& rma) noexcept {
  if (rma.state != State::awaiting_reads || rma.error != 0) return;
  rma.state = State::notifying;
  rma.connection->wake();
}

bool Rma::send_notice(Connection& connection, RmaOperation& rma) noexcept {
  const wire::Notice notice{rma.data, rma.transfer.length, wire::no_id};
  const uint8_t flags = wire::flags_of(rma.flags) | ((rma.flags & FI_WRITE) != 0 ? wire::write_flag : 0);
  if ((rma.flags & FI_DELIVERY_COMPLETE) != 0 && (rma.flags & FI_REMOTE_CQ_DATA) != 0) {
    if (!connection.ask(rma, notice, {flags})) return false;
    rma.state = State::awaiting_reply;
    rma.dequeue();
  } else {
    if (!connection.send(notice, {.flags = flags, .waiting = &rma})) return false;
    operations_.finish(rma);
  }
  return true;
}

Outcome Rma::on_reply(RmaOperation& rma, int error, Bytes payload) noexcept {
  const bool has_key = rma.state == State::awaiting_key && error == 0;
  if (payload.size() != (has_key ? sizeof(wire::U32) : 0)) return Outcome::violation;
  rma.connection->reply_received(rma);
  if (!has_key) {
    operations_.finish(rma, error);
    return Outcome::handled;
  }
  rma.state = State::transferring;
  const uint32_t key = *wire::take<wire::U32>(payload);
  const uint64_t asked = std::exchange(rma.transfer.ranges[rma.resolved++].key, key);
  constexpr size_t most_remembered = 4096;
  auto& known = rma.connection->inherited_keys();
  if (known.size() == most_remembered) known.clear();
  // Without memory to remember it, we ask again next time.
  catching([&] { return static_cast<int>(known.emplace(asked, key).second); });
  return Outcome::handled;
}

// The target.

// A notice has no key to check, since its region may rightly have been closed once the bytes were seen.
Outcome Rma::on_notice(Connection& connection, uint8_t flags, Bytes body) noexcept {
  const auto* notice = wire::take_all<wire::Notice>(body);
  if (notice == nullptr) return Outcome::violation;
  const RemoteAccess access{FI_RMA | ((flags & wire::write_flag) != 0 ? FI_REMOTE_WRITE : FI_REMOTE_READ) |
                                ((flags & wire::data_flag) != 0 ? FI_REMOTE_CQ_DATA : 0),
                            notice->length, notice->data};
  return replies_.answer(connection, notice->id, access, 0, [this](std::byte* /*payload*/) {
    return is_target_ ? wire::Verdict::success : wire::Verdict::denied;
  });
}

Outcome Rma::on_key_query(Connection& connection, Bytes body) noexcept {
  const auto* query = wire::take_all<wire::KeyQuery>(body);
  if (query == nullptr) return Outcome::violation;
  return replies_.answer(connection, query->id, {}, sizeof(wire::U32), [&](std::byte* payload) {
    const auto key = memory_.remote_key(query->key);
    if (key) new (payload) wire::U32{*key};
    return key ? wire::Verdict::success : wire::Verdict::denied;
  });
}

}  // namespace forkverbs::protocol::native
