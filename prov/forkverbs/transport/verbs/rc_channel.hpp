// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "base/assert.hpp"
#include "base/intrusive.hpp"
#include "transport/verbs/queue_pair.hpp"
#include "transport/verbs/rc_memory.hpp"
#include "transport/verbs/rc_pools.hpp"

namespace forkverbs::transport {

class RcTransport;
struct CqShard;

// A channel's work requests, oldest first. They finish in order, so one completion retires all before it.
class SendRing {
 public:
  static constexpr uint32_t depth = 120;
  // What a channel may always have posted. It borrows the rest from the room in the hardware CQ, because a
  // failure completes every request, signalled or not.
  static constexpr uint32_t own_share = 24;
  static constexpr uint32_t loan = depth - own_share;

  struct Entry {
    Cookie cookie;
    BouncePool::Buffer* buffer;
  };

  static bool is_send(const ibv_wc& completion) noexcept { return (completion.wr_id & 1U) != 0; }

  void signal_all() noexcept { signal_interval_ = 1; }
  uint32_t size() const noexcept { return tail_ - head_; }
  bool empty() const noexcept { return head_ == tail_; }
  // Changes whenever a request finishes.
  uint32_t finished() const noexcept { return head_; }
  bool ends_with_signal() const noexcept { return unsignalled_ == 0; }

  // Records a request that is about to be posted, and signals it if that is wanted or due.
  [[gnu::always_inline]] void push(ibv_send_wr& request, Cookie cookie, BouncePool::Buffer* buffer,
                                   bool signalled) noexcept {
    request.wr_id = 2 * uint64_t{tail_} + 1;
    if (signalled || ++unsignalled_ == signal_interval_) {
      request.send_flags |= IBV_SEND_SIGNALED;
      unsignalled_ = 0;
    }
    Entry& entry = entries_[tail_++ % entries_.size()];
    // Field by field, so that the cookie need not exist in memory.
    entry.cookie.pointer = cookie.pointer;
    entry.cookie.flags = cookie.flags;
    entry.buffer = buffer;
  }

  // How many requests a completion accounts for, its own included.
  uint32_t finished_by(const ibv_wc& completion) const noexcept {
    const uint32_t before = static_cast<uint32_t>(completion.wr_id / 2) - head_;
    return before < size() ? before + 1 : 0;
  }
  bool is_oldest(const ibv_wc& completion) const noexcept { return completion.wr_id / 2 == head_; }
  const Entry& oldest() const noexcept { return entries_[head_ % entries_.size()]; }
  void pop() noexcept { ++head_; }

 private:
  uint32_t head_ = 0;
  uint32_t tail_ = 0;
  uint32_t unsignalled_ = 0;
  uint32_t signal_interval_ = 16;
  // With room beyond the depth for a ping.
  std::array<Entry, 128> entries_;
};

// Keeps back inline frames that another will follow at once, so that they go to the device in one chain.
class Doorbell {
 public:
  static constexpr size_t max_inline = 256;

  bool is_pending() const noexcept { return count_ != 0; }
  // Takes a copy of the request and of its bytes. False if there is no room.
  bool defer(RcChannel& channel, const ibv_send_wr& request) noexcept;
  // Posts what was kept back, with `request` after it.
  void ring_with(RcChannel& channel, ibv_send_wr& request) noexcept;
  void ring() noexcept;

 private:
  struct Deferred {
    ibv_send_wr request;
    ibv_sge part;
    std::array<std::byte, max_inline> bytes;
  };

  size_t count_ = 0;
  RcChannel* channel_ = nullptr;
  std::array<Deferred, 15> deferred_;
};

// Tags of the lists that RcTransport keeps channels on.
struct ByNumber;
struct Ticking;
struct Starved;
struct Closing;

// One RC connection. transport.hpp says what its public methods do.
class RcChannel : public Hook<ByNumber>, public Hook<Ticking>, public Hook<Starved>, public Hook<Closing> {
 public:
  explicit RcChannel(RcTransport& transport) noexcept;
  RcChannel(const RcChannel&) = delete;
  RcChannel& operator=(const RcChannel&) = delete;

  State state() const noexcept { return state_; }
  // The positive error that it closed with.
  int error() const noexcept { return error_; }
  bool reserve(size_t count, size_t left_over) noexcept;
  void unreserve(size_t count) noexcept;
  size_t reserve_limit() const noexcept { return pool_->reserve_limit(); }

  size_t inline_limit() const noexcept { return inline_limit_; }
  bool has_room() const noexcept { return ring_.size() < allowance_; }
  bool make_ready() noexcept;

  [[gnu::always_inline]] void send_inline(Bytes frame, Cookie cookie, const SendOptions& options) noexcept {
    // One part, since bnxt_re garbles an inline send that has more.
    ibv_sge part = part_at(frame.data(), frame.size(), 0);
    ibv_send_wr request;
    describe_send(request, &part, 1, IBV_SEND_INLINE, options);
    ring_.push(request, cookie, nullptr, options.signalled);
    if (!options.more || !doorbell_.defer(*this, request)) post(request);
  }
  bool send(Bytes head, const Body& body, Cookie cookie, const SendOptions& options) noexcept;

  bool takes_whole(const Rdma& rdma) const noexcept {
    return rdma.local.iov_len <= (rdma.local_key ? longest_rdma_ : rc_frame_size);
  }
  [[gnu::always_inline]] std::optional<size_t> rdma(const Rdma& rdma, Cookie cookie,
                                                    const SendOptions& options) noexcept;
  bool expose(RcBuffers& buffers) noexcept;

  void ping() noexcept;
  bool is_idle() const noexcept { return ring_.empty(); }
  bool will_be_idle() const noexcept { return ring_.ends_with_signal(); }
  bool can_drop_at_once() const noexcept { return !is_iwarp_ || (is_answered_ && !probe_qp_); }
  [[gnu::cold]] void close(int error) noexcept;

 private:
  friend class Doorbell;
  friend class RcConnector;
  friend class RcTransport;

  // Closing looks at an empty CQ before each step, so that nothing that arrived is lost.
  enum class CloseStep : uint8_t { flushing, flushed, destroyed };
  // What a connection id's events are about.
  struct EventOwner {
    RcChannel* channel;
    bool is_probe;
  };

  static ibv_sge part_at(const void* start, size_t length, uint32_t key) noexcept {
    return {reinterpret_cast<uintptr_t>(start), static_cast<uint32_t>(length), key};
  }
  // The rest of a work request has no meaning for a send, and is too long to clear for each one.
  [[gnu::always_inline]] static void describe_send(ibv_send_wr& request, ibv_sge* parts, int count,
                                                   unsigned flags, const SendOptions& options) noexcept {
    request.next = nullptr;
    request.sg_list = parts;
    request.num_sge = count;
    request.opcode = options.invalidate ? IBV_WR_SEND_WITH_INV : IBV_WR_SEND;
    request.send_flags = flags;
    if (options.invalidate) request.invalidate_rkey = *options.invalidate;
  }
  [[gnu::always_inline]] void post(ibv_send_wr& request) noexcept {
    FV_ASSERT(state_ == State::established);
    if (doorbell_.is_pending()) [[unlikely]]
      return doorbell_.ring_with(*this, request);
    post_now(request);
  }
  [[gnu::always_inline]] void post_now(ibv_send_wr& first) noexcept {
    is_iwarp_ ? post_with_acknowledgement(first) : post_chain(first);
  }
  [[gnu::cold]] void post_with_acknowledgement(ibv_send_wr& first) noexcept;
  [[gnu::always_inline]] void post_chain(ibv_send_wr& first) noexcept {
    ibv_send_wr* refused;
    if (const int result = ibv_post_send(qp_.get(), &first, &refused); result != 0) [[unlikely]]
      mark_broken(result);
  }
  [[gnu::cold]] void mark_broken(int result) noexcept;

  bool make_room(uint32_t requests = 1) noexcept {
    return ring_.size() + requests <= allowance_ || borrow_room();
  }
  bool borrow_room() noexcept;
  void return_room() noexcept;
  bool find_buffer() noexcept;
  BouncePool::Buffer* take_buffer(const iovec& destination) noexcept;
  bool open_sink(BouncePool::Buffer& buffer) noexcept;
  // Takes the oldest request off the ring.
  Cookie retire(bool succeeded) noexcept {
    const auto [cookie, buffer] = ring_.oldest();
    ring_.pop();
    if (buffer != nullptr) release(*buffer, succeeded);
    return cookie;
  }
  void release(BouncePool::Buffer& buffer, bool succeeded) noexcept;
  void destroy_queue_pair() noexcept;
  void disconnect() noexcept;
  void end_probe() noexcept;

  uint32_t qp_number_ = 0;
  uint32_t inline_limit_ = 0;
  uint32_t allowance_ = 0;
  State state_ = State::resolving;
  CloseStep close_step_ = CloseStep::flushing;
  bool is_iwarp_;
  // A request was turned down, and the owner waits for Events::on_room.
  bool is_blocked_ = false;
  // A post failed, so the ring no longer says what the device has.
  bool is_broken_ = false;
  // A completion has more to do than retire its request: the channel is blocked or broken, or has a loan.
  bool needs_attention_ = false;
  // It was closed with a loan, which its flush still needs.
  bool has_loan_ = false;
  int error_ = 0;
  size_t longest_rdma_ = 0;
  size_t bounce_buffers_ = 0;
  size_t reserved_ = 0;

  RcTransport& transport_;
  Doorbell& doorbell_;
  CqShard* shard_ = nullptr;
  ReceivePool* pool_ = nullptr;
  std::unique_ptr<ReceivePool> own_pool_;
  SocketAddress remote_;
  CmId id_;
  QueuePair qp_;
  Windows windows_;
  Range peer_scratch_byte_{};

  // Ticks without a sign of life, or since closing began.
  unsigned silent_ticks_ = 0;
  uint32_t finished_at_last_tick_ = 0;
  bool host_answered_ = false;
  // No request of ours is on its way.
  bool is_answered_ = true;
  // When we last knew that no answer to our request had come.
  Milliseconds unanswered_at_ = 0;
  // iWARP connects only real queue pairs.
  QueuePair probe_qp_;
  CmId probe_;
  EventOwner own_events_{this, false};
  EventOwner probe_events_{this, true};

  SendRing ring_;
};

inline std::optional<size_t> RcChannel::rdma(const Rdma& rdma, Cookie cookie,
                                             const SendOptions& options) noexcept {
  if (!make_room()) return std::nullopt;
  const size_t length = std::min(rdma.local.iov_len, rdma.local_key ? longest_rdma_ : rc_frame_size);
  const bool is_inline = rdma.writes && length <= inline_limit_;
  ibv_sge part = part_at(rdma.local.iov_base, length, rdma.local_key.value_or(0));
  BouncePool::Buffer* buffer = nullptr;
  if (!is_inline && !rdma.local_key && length != 0) {
    buffer = take_buffer({rdma.local.iov_base, rdma.writes ? 0 : length});
    if (buffer == nullptr) return std::nullopt;
    if (rdma.writes) std::memcpy(buffer->data, rdma.local.iov_base, length);
    part = part_at(buffer->data, length, buffer->sink ? buffer->sink.get()->lkey : buffer->key);
  }
  ibv_send_wr request;
  // Some devices take a part of no bytes to mean 2 GiB, and irdma looks at the first even if there is none.
  describe_send(request, &part, length != 0 ? 1 : 0, is_inline ? IBV_SEND_INLINE : 0, {});
  request.opcode = rdma.writes ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ;
  request.wr.rdma = {rdma.address, rdma.remote_key};
  ring_.push(request, cookie, buffer, options.signalled || !is_inline);
  post(request);
  return length;
}

}  // namespace forkverbs::transport
