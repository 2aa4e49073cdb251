// SPDX-License-Identifier: BSD-2-Clause
#include "transport/verbs/rc_channel.hpp"

#include "transport/verbs/rc_transport.hpp"

namespace forkverbs::transport {

bool Doorbell::defer(RcChannel& channel, const ibv_send_wr& request) noexcept {
  if (count_ == deferred_.size()) return false;
  if (channel_ != &channel) ring();
  Deferred& copy = deferred_[count_];
  copy.part = RcChannel::part_at(copy.bytes.data(), request.sg_list->length, 0);
  std::memcpy(copy.bytes.data(), reinterpret_cast<const void*>(request.sg_list->addr), copy.part.length);
  copy.request = request;
  copy.request.sg_list = &copy.part;
  if (count_ != 0) deferred_[count_ - 1].request.next = &copy.request;
  ++count_;
  channel_ = &channel;
  return true;
}

void Doorbell::ring_with(RcChannel& channel, ibv_send_wr& request) noexcept {
  const bool chains = channel_ == &channel;
  if (chains) deferred_[count_ - 1].request.next = &request;
  ring();
  if (!chains) channel.post_now(request);
}

void Doorbell::ring() noexcept {
  if (std::exchange(count_, 0) != 0) channel_->post_now(deferred_[0].request);
}

RcChannel::RcChannel(RcTransport& transport) noexcept
    : is_iwarp_{transport.domain_.device().is_iwarp()},
      transport_{transport},
      doorbell_{transport.doorbell_} {
  ++transport.channel_count_;
  transport.watch(*this);
}

bool RcChannel::reserve(size_t count, size_t left_over) noexcept {
  if (!pool_->reserve(count, left_over)) return false;
  reserved_ += count;
  return true;
}

void RcChannel::unreserve(size_t count) noexcept {
  pool_->unreserve(count);
  reserved_ -= count;
}

bool RcChannel::make_ready() noexcept {
  // The pieces of one transfer, and a frame after them.
  return make_room(2 * max_parts) && find_buffer();
}

bool RcChannel::borrow_room() noexcept {
  needs_attention_ = true;
  if (allowance_ != SendRing::own_share || transport_.spare_completions_ < SendRing::loan) {
    is_blocked_ = true;
    return false;
  }
  transport_.spare_completions_ -= SendRing::loan;
  allowance_ = SendRing::depth;
  return true;
}

void RcChannel::return_room() noexcept {
  if (allowance_ == SendRing::depth && ring_.size() < SendRing::own_share) {
    allowance_ = SendRing::own_share;
    transport_.spare_completions_ += SendRing::loan;
  }
  needs_attention_ = allowance_ == SendRing::depth || is_broken_;
}

bool RcChannel::find_buffer() noexcept {
  BouncePool& pool = transport_.bounce_pool_;
  if (pool.has_free() || pool.try_to_grow(transport_.channel_count_, bounce_buffers_ == 0)) [[likely]]
    return true;
  enlist<RcChannel, Starved>(transport_.starved_, *this);
  return false;
}

BouncePool::Buffer* RcChannel::take_buffer(const iovec& destination) noexcept {
  if (!find_buffer()) return nullptr;
  ++bounce_buffers_;
  BouncePool::Buffer& buffer = transport_.bounce_pool_.take();
  buffer.destination = destination;
  if (!is_iwarp_ || destination.iov_len == 0 || open_sink(buffer)) [[likely]]
    return &buffer;
  release(buffer, false);
  // The ping's completion has the owner try again.
  is_blocked_ = needs_attention_ = true;
  ping();
  return nullptr;
}

// iWARP answers a read with a write, so the peer needs a right to the buffer, for this read alone.
bool RcChannel::open_sink(BouncePool::Buffer& buffer) noexcept {
  const memory::Range bytes = *memory::Range::of(buffer.data, buffer.destination.iov_len);
  const auto pin = [&] {
    return transport_.domain_.cache().add(bytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE,
                                          memory::Cache::Keep::never);
  };
  auto lease = pin();
  if (!lease && transport_.spare_for_sinks_) {
    transport_.spare_for_sinks_ = {};
    lease = pin();
  }
  if (lease) {
    buffer.sink = std::move(*lease);
    ++transport_.open_sinks_;
  } else if (transport_.open_sinks_ == 0 && !is_broken_) {
    // No read will end and make room.
    memory::explain_failure(lease.error(), bytes.size());
    mark_broken(ENOBUFS);
  }
  return lease.has_value();
}

// On iWARP a send or a write completes once TCP has taken it. Only the answer to a later read shows that the
// peer has it, so the chain's one completion is a read's.
void RcChannel::post_with_acknowledgement(ibv_send_wr& first) noexcept {
  ibv_send_wr* last = &first;
  for (; last->next != nullptr; last = last->next) last->send_flags &= ~IBV_SEND_SIGNALED;
  ibv_send_wr read{.wr_id = last->wr_id, .opcode = IBV_WR_RDMA_READ, .send_flags = IBV_SEND_SIGNALED};
  if (last->opcode != IBV_WR_RDMA_READ) {
    last->send_flags &= ~IBV_SEND_SIGNALED;
    last = last->next = &read;
  }
  // siw answers an empty read with whatever it sent last, if it was busy. So these read a byte.
  const memory::PinnedBlock& scratch = transport_.scratch_byte_;
  ibv_sge sink = part_at(scratch.data(), 1, scratch.lkey());
  if (last->num_sge == 0) {
    last->sg_list = &sink;
    last->num_sge = 1;
    last->wr.rdma = {peer_scratch_byte_.address, static_cast<uint32_t>(peer_scratch_byte_.key)};
  }
  post_chain(first);
  transport_.watch(*this);
}

bool RcChannel::send(Bytes head, const Body& body, Cookie cookie, const SendOptions& options) noexcept {
  if (!make_room()) return false;
  const size_t length = head.size() + body.length;
  const auto fill = [&](std::byte* frame, size_t body_length) {
    std::memcpy(frame, head.data(), head.size());
    gather(frame + head.size(), body.parts, body.offset, body_length);
  };
  if (length <= inline_limit_) {
    std::array<std::byte, Doorbell::max_inline> frame;
    if (body.length != 0) fill(frame.data(), body.length);
    send_inline({body.length != 0 ? frame.data() : head.data(), length}, cookie, options);
    return true;
  }

  BouncePool::Buffer* buffer = take_buffer({});
  if (buffer == nullptr) return false;
  // Below this, a copy costs less than a second gather entry.
  constexpr size_t shortest_gathered = 1024;
  const bool gathers = body.key && body.length >= shortest_gathered;
  fill(buffer->data, gathers ? 0 : body.length);
  std::array<ibv_sge, 2> parts{part_at(buffer->data, gathers ? head.size() : length, buffer->key)};
  if (gathers)
    parts[1] = part_at(static_cast<std::byte*>(body.parts[0].iov_base) + body.offset, body.length, *body.key);
  ibv_send_wr request;
  describe_send(request, parts.data(), gathers ? 2 : 1, 0, options);
  ring_.push(request, cookie, buffer, true);
  post(request);
  return true;
}

bool RcChannel::expose(RcBuffers& buffers) noexcept {
  if (!buffers.uses_windows_ || !buffers.is_pinned()) return true;
  buffers.lender_ = &windows_;
  if (!make_room(buffers.part_count_ + 1)) return false;
  while (buffers.bound_ < buffers.part_count_) {
    const auto window = windows_.take(transport_.domain_);
    if (!window) return true;
    const size_t part = buffers.bound_++;
    buffers.windows_[part] = *window;
    ibv_mw* mw = (*window)->get();
    const uint32_t key = ibv_inc_rkey(mw->rkey);
    const iovec& bytes = buffers.parts_[part];
    ibv_send_wr request{.opcode = IBV_WR_BIND_MW};
    request.bind_mw = {mw,
                       key,
                       {buffers.pins[part].get(), reinterpret_cast<uintptr_t>(bytes.iov_base), bytes.iov_len,
                        IBV_ACCESS_REMOTE_READ}};
    // A fence waits for reads, and a read ends only when nothing before it can be sent again.
    ibv_send_wr read;
    ibv_sge nothing{};
    const bool needs_fence = part == 0 && !is_idle() && transport_.domain_.device().quirks().repeats_binds;
    if (needs_fence) {
      request.send_flags = IBV_SEND_FENCE;
      describe_send(read, &nothing, 0, 0, {});
      read.opcode = IBV_WR_RDMA_READ;
      read.wr.rdma = {};
      read.next = &request;
      ring_.push(read, {}, nullptr, false);
    }
    ring_.push(request, {}, nullptr, false);
    post(needs_fence ? read : request);
    // Drivers read the old key as they post, and leave this to us.
    mw->rkey = key;
  }
  return true;
}

// An empty write or read, which the peer's NIC answers with no help from its process. A full ring needs none
// to find a dead host, and it has one entry more for this.
void RcChannel::ping() noexcept {
  if (ring_.size() > allowance_ || is_broken_) return;
  ibv_send_wr request{.opcode = is_iwarp_ ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE};
  ring_.push(request, {}, nullptr, true);
  post(request);
}

void RcChannel::release(BouncePool::Buffer& buffer, bool succeeded) noexcept {
  if (buffer.sink) [[unlikely]] {
    buffer.sink.reset();
    --transport_.open_sinks_;
    if (succeeded) transport_.keep_spare_for_sinks();
  }
  const iovec& to = buffer.destination;
  if (succeeded && to.iov_len != 0) std::memcpy(to.iov_base, buffer.data, to.iov_len);
  transport_.bounce_pool_.release(buffer);
  --bounce_buffers_;
}

void RcChannel::mark_broken(int result) noexcept {
  FV_WARN(FI_LOG_EP_DATA,
          "the device refused a send to %s (%s): the connection closes; see dmesg for the cause",
          remote_.text().data(), error_text(post_error(result)));
  // Nothing more may go, or the peer would see a gap, and a later completion would vouch for this request.
  is_broken_ = needs_attention_ = true;
  qp_.flush();
  transport_.watch(*this);
}

void RcChannel::close(int error) noexcept {
  if (state_ == State::closing) return;
  doorbell_.ring();
  // Its completion tells which unsignalled requests had finished.
  if (!will_be_idle()) ping();
  // On iWARP, destroying an id blocks until its request has been answered, so that is put off.
  if (!is_iwarp_ || is_answered_) disconnect();
  if (!probe_qp_) end_probe();
  has_loan_ = std::exchange(allowance_, 0) == SendRing::depth;
  state_ = State::closing;
  error_ = error;
  silent_ticks_ = 0;
  transport_.begin_closing(*this);
}

void RcChannel::disconnect() noexcept {
  qp_.disconnect(id_);
  id_ = {};
}

void RcChannel::end_probe() noexcept {
  probe_ = {};
  probe_qp_.destroy();
}

void RcChannel::destroy_queue_pair() noexcept {
  id_ = {};
  end_probe();
  windows_.end_all();
  qp_.destroy();
  close_step_ = CloseStep::destroyed;
}

}  // namespace forkverbs::transport
