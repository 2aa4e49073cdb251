// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "base/copy_short.hpp"
#include "rdm/engine.hpp"

// The engine's polling loop. A completion is plain if it ends one inline send, or brings a whole message
// that fits a posted receive. Those go to a sink, and all others take the general way, to the Reporter.
// A sink has has_room(), transmitted(), received(), which also fills the receive's buffer, and keep_order()
// for after anything else may have been reported.
namespace forkverbs::rdm {

inline Envelope envelope_of(uint8_t flags, uint64_t tag, uint64_t data, size_t length) noexcept {
  const bool is_tagged = (flags & wire::tagged_flag) != 0;
  const bool has_data = (flags & wire::data_flag) != 0;
  return {(is_tagged ? FI_TAGGED : 0) | (has_data ? FI_REMOTE_CQ_DATA : 0), is_tagged ? tag : 0,
          has_data ? data : 0, length};
}

template <class Sink>
[[gnu::always_inline]] inline void Engine::progress(Sink& sink) noexcept {
  doorbell.ring_if_pending();
  const int handled = poll(sink);
  if (--until_clock_read_ == 0 || handled == 0 || links.has_closing()) [[unlikely]]
    do_chores(handled);
}

template <class Sink>
[[gnu::always_inline]] inline int Engine::poll(Sink& sink) noexcept {
  if (stuck_count_ != 0) [[unlikely]]
    return resume() ? batch_size : 0;

  const int count = ibv_poll_cq(cq.get(), batch_size, batch_.data());
  if (count <= 0) {
    if (count < 0) [[unlikely]]
      break_down(FI_EIO);
    burst_ = 0;
    return 0;
  }
  const ibv_wc* next = batch_.data();
  const ibv_wc* const end = next + count;
  do {
    if (sink.has_room() && handle_fast(*next, sink)) [[likely]]
      continue;
    if (!handle(next, end)) [[unlikely]]
      return 0;
    sink.keep_order();
  } while (++next != end);

  if (count < batch_size) [[likely]] {
    burst_ = 0;
  } else {
    receive_pool.note_burst(burst_ += batch_size, links.size());
  }
  return count;
}

// Each of these changes nothing unless it succeeds.
template <class Sink>
[[gnu::always_inline]] inline bool Engine::handle_fast(const ibv_wc& completion, Sink& sink) noexcept {
  if (completion.status != IBV_WC_SUCCESS) [[unlikely]]
    return false;
  return SendRing::is_send(completion) ? end_send_fast(completion, sink)
                                       : receive_fast(completion, sink);
}

template <class Sink>
[[gnu::always_inline]] inline bool Engine::end_send_fast(const ibv_wc& completion, Sink& sink) noexcept {
  Link* link = links.find(SendRing::slot_of(completion));
  if (link == nullptr || link->is_broken || link->is_stalled) [[unlikely]]
    return false;
  const Posted* posted = link->ring.sole_one_finished_by(completion);
  if (posted == nullptr || (posted->flags & FI_COMPLETION) == 0) [[unlikely]]
    return false;
  link->ring.pop();
  sink.transmitted(posted->context, posted->flags);
  links.return_room(*link);
  return true;
}

template <class Sink>
[[gnu::always_inline]] inline bool Engine::receive_fast(const ibv_wc& completion, Sink& sink) noexcept {
  const std::byte* frame = ReceivePool::slot_of(completion).data();
  const auto& header = *reinterpret_cast<const wire::Header*>(frame);
  if (completion.opcode != IBV_WC_RECV || header.type != wire::Type::message) [[unlikely]]
    return false;
  // With its flags known, a frame's layout is too.
  if (header.flags == wire::tagged_flag) [[likely]]
    return match_fast<wire::tagged_flag>(completion, frame, sink);
  if (header.flags == (wire::tagged_flag | wire::data_flag)) {
    return match_fast<wire::tagged_flag | wire::data_flag>(completion, frame, sink);
  }
  return header.flags == 0 && match_fast<0>(completion, frame, sink);
}

template <uint8_t flags, class Sink>
[[gnu::always_inline]] inline bool Engine::match_fast(const ibv_wc& completion, const std::byte* frame,
                                                         Sink& sink) noexcept {
  constexpr size_t head_length = sizeof(wire::Header) + wire::message_prefix_length(flags);
  const auto& header = *reinterpret_cast<const wire::Header*>(frame);
  Link* link = links.find(header.slot);
  if (link == nullptr || link->qp_number != completion.qp_num || link->state != Link::State::established ||
      link->is_held || link->is_stalled || completion.byte_len < head_length) [[unlikely]] {
    return false;
  }
  const wire::Message message =
      *wire::decode_message(flags, {frame + sizeof header, head_length - sizeof header});
  const Envelope envelope = envelope_of(flags, message.tag, message.data, completion.byte_len - head_length);
  const fi_addr_t source = link->peer.get()->index;
  Receive* posted = inbox.find(envelope, source);
  if (posted == nullptr || !inbox.is_plain(*posted, envelope.length, source) ||
      !link->credits.admit(true, header.credits)) [[unlikely]] {
    return false;
  }

  const fi_cq_tagged_entry entry = inbox.end_fast(*posted, envelope);
  sink.received(entry, source, frame + head_length);
  receive_pool.release(ReceivePool::slot_of(completion));
  if (link->credits.should_return()) [[unlikely]] {
    sender.pump(*link);
    sink.keep_order();
  }
  return true;
}

}  // namespace forkverbs::rdm
