// SPDX-License-Identifier: BSD-2-Clause
#include "rdm/sender.hpp"

#include "rdm/frame_writer.hpp"
#include "rdm/rdma.hpp"

namespace forkverbs::rdm {
namespace {

using Awaits = Operation::Awaits;
using Step = Operation::Step;

// Below this, a copy costs less than a second gather entry.
constexpr size_t shortest_gathered = 1024;

wire::Details details_of(const Operation& operation) noexcept {
  return {.subject = operation.subject,
          .data = operation.data,
          .length = operation.length,
          .id = operation.id,
          .range_count = operation.range_count};
}

wire::Bytes ranges_of(const Operation& operation) noexcept {
  return std::as_bytes(std::span{operation.ranges.data(), operation.range_count});
}

int error_of(wire::Verdict verdict) noexcept {
  if (verdict == wire::Verdict::success) return 0;
  return verdict == wire::Verdict::denied ? FI_EACCES : FI_EINVAL;
}

}  // namespace

void Sender::pump(Link& link) noexcept {
  if (link.state != Link::State::established) return;
  const bool sent_all =
      drain(link, link.replies) && (!link.carries_requests() || drain(link, link.peer->requests));
  if (!sent_all) engine_.links.watch(link);
  if ((link.credits.should_return() && link.unsent_replies < wire::window) || link.owes_news) {
    if (FrameWriter frame{engine_, link, wire::Type::credit, 0}) {
      frame.send();
      link.owes_news = false;
    }
  }
  link.is_stalled = !sent_all || link.owes_news || link.credits.should_return();
}

bool Sender::drain(Link& link, List<Operation, InQueue>& queue) noexcept {
  while (!queue.empty()) {
    Operation& operation = queue.front();
    if (!advance(link, operation)) return false;
    operation.leave_queue();
    engine_.operations.settle(operation);
  }
  return true;
}

bool Sender::advance(Link& link, Operation& operation) noexcept {
  switch (operation.step) {
    case Step::message: return send_message(link, operation);
    case Step::more:
    case Step::data: return send_segments(link, operation);
    case Step::write:
    case Step::read:
    case Step::notice: return post_rdma(engine_, link, operation);
    case Step::atomic: return send_atomic(link, operation);
    case Step::clear: return send_clear(link, operation);
    default: return send_done(link, operation);
  }
}

bool Sender::send_message(Link& link, Operation& operation) noexcept {
  if (link.is_held || operation.length > wire::max_eager_message ||
      (operation.flags & FI_MATCH_COMPLETE) != 0) {
    return send_announce(link, operation);
  }
  const bool wants_reply = (operation.flags & FI_DELIVERY_COMPLETE) != 0;
  if (!wants_reply && operation.length <= wire::max_payload) {
    std::array<std::byte, wire::max_message_prefix> prefix;
    const size_t length = wire::encode_message_prefix(prefix.data(), wire_flags(operation.flags),
                                                      operation.subject, operation.data);
    return send_segment(link, operation, wire::Type::message, {prefix.data(), length});
  }

  if (wants_reply && !engine_.operations.assign_id(operation, link)) return false;
  wire::Details details = details_of(operation);
  details.id = wants_reply ? operation.id : wire::no_id;
  if (!send_segment(link, operation, wire::Type::start, bytes_of(details))) return false;
  operation.awaits = wants_reply ? Awaits::done : Awaits::nothing;
  operation.step = Step::more;
  return send_segments(link, operation);
}

bool Sender::send_announce(Link& link, Operation& operation) noexcept {
  if (!engine_.operations.assign_id(operation, link)) return false;
  if (operation.uses_windows && !bind_windows(engine_, link, operation)) return false;
  const wire::Bytes ranges = ranges_of(operation);
  FrameWriter frame{engine_, link, wire::Type::announce, sizeof(wire::Details) + ranges.size()};
  if (!frame) return false;
  wire::Details details = details_of(operation);
  if (operation.uses_windows && operation.range_count == 1) details.options = wire::invalidate_option;
  frame.put(bytes_of(details));
  frame.put(ranges);
  frame.send(wire_flags(operation.flags));
  operation.awaits = Awaits::clear_or_done;
  return true;
}

bool Sender::send_segments(Link& link, Operation& operation) noexcept {
  const wire::Details details{.id = operation.peer_id};
  const bool is_cleared = operation.step == Step::data;
  while (operation.offset < operation.length) {
    if (!send_segment(link, operation, is_cleared ? wire::Type::data : wire::Type::more,
                      is_cleared ? bytes_of(details) : wire::Bytes{})) {
      return false;
    }
  }
  return true;
}

bool Sender::send_segment(Link& link, Operation& operation, wire::Type type, wire::Bytes prefix) noexcept {
  const size_t length = std::min(operation.length - operation.offset, wire::max_payload);
  const bool gathers = operation.part_count == 1 && operation.has_key(0) && length >= shortest_gathered;
  FrameWriter frame{engine_, link, type, prefix.size() + length, gathers};
  if (!frame) return false;
  OperationPool::begin(operation, link);
  frame.put(prefix);

  const size_t offset = std::exchange(operation.offset, operation.offset + length);
  const uint8_t flags =
      type == wire::Type::message || type == wire::Type::start ? wire_flags(operation.flags) : 0;
  if (gathers) {
    const ibv_sge tail{reinterpret_cast<uintptr_t>(operation.parts[0].iov_base) + offset,
                       static_cast<uint32_t>(length), operation.local_keys[0]};
    frame.send(flags, &operation, &tail);
  } else {
    gather(frame.extend(length), operation.iov(), offset, length);
    // A reply proves delivery. Without one, the last frame's acknowledgement must.
    const bool gets_reply = type == wire::Type::data || (operation.flags & FI_DELIVERY_COMPLETE) != 0;
    frame.send(flags, operation.offset == operation.length && !gets_reply ? &operation : nullptr);
  }
  return true;
}

bool Sender::send_atomic(Link& link, Operation& operation) noexcept {
  if (!engine_.operations.assign_id(operation, link)) return false;
  const wire::Bytes ranges = ranges_of(operation);
  FrameWriter frame{engine_, link, wire::Type::atomic,
                    sizeof(wire::Details) + ranges.size() + operation.payload.size()};
  if (!frame) return false;
  frame.put(bytes_of(details_of(operation)));
  frame.put(ranges);
  frame.put(operation.payload);
  frame.send(wire_flags(operation.flags));
  operation.awaits = Awaits::done;
  return true;
}

bool Sender::send_clear(Link& link, Operation& operation) noexcept {
  if (!engine_.operations.assign_id(operation, link)) return false;
  FrameWriter frame{engine_, link, wire::Type::clear, sizeof(wire::Details)};
  if (!frame) return false;
  frame.put(
      bytes_of(wire::Details{.data = operation.id, .length = operation.length, .id = operation.peer_id}));
  frame.send();
  operation.awaits = Awaits::data;
  return true;
}

bool Sender::send_done(Link& link, Operation& operation) noexcept {
  FrameWriter frame{engine_, link, wire::Type::done, sizeof(wire::Details) + operation.payload.size()};
  if (!frame) return false;
  frame.put(bytes_of(wire::Details{.id = operation.peer_id, .verdict = operation.verdict}));
  frame.put(operation.payload);
  --link.unsent_replies;
  if (operation.uses_windows) frame.invalidate(static_cast<uint32_t>(operation.ranges[0].key));
  frame.send();
  return true;
}

bool Sender::hear_done(Link& link, const wire::Body& body) noexcept {
  Operation* operation = link.awaiting.find(body.details.id);
  if (operation == nullptr) return false;
  const int error = error_of(body.details.verdict);
  if (operation->awaits == Awaits::key) return hear_key(engine_, *operation, error, body.payload);
  if ((operation->awaits != Awaits::done && operation->awaits != Awaits::clear_or_done) ||
      operation->is_queued()) {
    return false;
  }

  const bool fetches = operation->step == Step::atomic && operation->part_count != 0 && error == 0;
  if (body.payload.size() != (fetches ? operation->length : 0)) return false;
  scatter(operation->iov(), 0, body.payload.data(), body.payload.size());
  OperationPool::end_windows(*operation, link.invalidated_key);
  if (operation->error == 0) operation->error = error;
  operation->awaits = Awaits::nothing;
  operation->offset = operation->length;
  engine_.operations.settle(*operation);
  return true;
}

bool Sender::hear_clear(Link& link, const wire::Body& body) noexcept {
  Operation* operation = link.awaiting.find(body.details.id);
  if (operation == nullptr || operation->awaits != Awaits::clear_or_done ||
      body.details.length > operation->length) {
    return false;
  }
  operation->awaits = Awaits::done;
  operation->step = Step::data;
  operation->length = body.details.length;
  operation->peer_id = static_cast<uint32_t>(body.details.data);
  if (!link.is_closing()) link.peer->requests.push_back(*operation);
  return true;
}

void Sender::complete(const ibv_wc& completion) noexcept {
  Link* link = engine_.links.find(SendRing::slot_of(completion));
  if (link == nullptr) [[unlikely]]
    return;
  if (completion.status != IBV_WC_SUCCESS || link->is_broken) [[unlikely]]
    return complete_with_error(*link, completion);
  for (uint32_t count = link->ring.finished_by(completion); count != 0; --count) {
    engine_.operations.retire(*link, 0, 0);
  }
  engine_.links.return_room(*link);
  if (link->has_work() || link->owes_news) pump(*link);
  if (!starved_.empty()) [[unlikely]]
    feed_starved();
}

void Sender::complete_with_error(Link& link, const ibv_wc& completion) noexcept {
  const bool succeeded = completion.status == IBV_WC_SUCCESS;
  const bool was_flushed = completion.status == IBV_WC_WR_FLUSH_ERR;
  const int cause = transport::error_of(completion.status);
  if (!succeeded) engine_.links.fail(link, cause == FI_ETIMEDOUT ? cause : FI_ECONNRESET);

  // Requests before this one had finished, unless the device never got them all.
  for (uint32_t count = link.ring.finished_by(completion); count != 0; --count) {
    if (succeeded || (count > 1 && !link.is_broken)) {
      engine_.operations.retire(link, 0, 0);
    } else {
      engine_.operations.retire(link, was_flushed || count > 1 ? link.error : cause, completion.status);
    }
  }
}

BouncePool::Buffer* Sender::take_buffer(Link& link) noexcept {
  BouncePool::Buffer* buffer = engine_.bounce_pool.take(engine_.links.size(), link.bounce_buffers == 0);
  if (buffer != nullptr) {
    ++link.bounce_buffers;
    buffer->length = 0;
  } else if (!link.Hook<Starved>::is_linked()) {
    starved_.push_back(link);
  }
  return buffer;
}

void Sender::feed_starved() noexcept {
  while (!starved_.empty() && engine_.bounce_pool.has_free()) {
    Link& link = starved_.front();
    starved_.pop_front();
    pump(link);
  }
}

}  // namespace forkverbs::rdm
