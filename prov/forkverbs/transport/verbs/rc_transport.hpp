// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "base/hash_index.hpp"
#include "core/timer.hpp"
#include "core/wait_object.hpp"
#include "transport/verbs/hardware_cq.hpp"
#include "transport/verbs/rc_connector.hpp"

namespace forkverbs::transport {

// A hardware CQ that has room for all that its channels and its shared receive queues can complete.
struct CqShard {
  HardwareCq cq;
  std::list<ReceivePool> pools;
  size_t channels = 0;
};

// The transport over RC queue pairs. An endpoint's channels share one hardware CQ, for as long as the device
// lets that grow. transport.hpp says what its public methods do.
class RcTransport {
 public:
  using Channel = RcChannel;
  using Buffers = RcBuffers;
  using Memory = RcMemory;

  explicit RcTransport(core::Guarded& endpoint) noexcept : domain_{endpoint.domain()}, memory_{endpoint} {}
  RcTransport(const RcTransport&) = delete;
  RcTransport& operator=(const RcTransport&) = delete;

  Status open(const SocketAddress& address, Events<RcChannel>& events,
              Handshake<RcChannel>& handshake) noexcept;
  void set_type_of_service(std::optional<uint8_t> type) noexcept { connector_.set_type_of_service(type); }
  Status bind(const SocketAddress& address) noexcept { return connector_.bind(address); }
  Status listen() noexcept { return connector_.listen(); }
  Status connect(RcChannel& channel, const SocketAddress& to) noexcept {
    return connector_.connect(channel, to);
  }
  const SocketAddress& address() const noexcept { return connector_.address(); }
  RcMemory& memory() noexcept { return memory_; }
  static size_t frame_size() noexcept { return rc_frame_size; }
  static Result<uint64_t> random() noexcept;
  static Milliseconds now() noexcept { return coarse_now(); }

  [[gnu::always_inline]] void flush() noexcept {
    if (doorbell_.is_pending()) [[unlikely]]
      doorbell_.ring();
  }

  template <class Handler>
  [[gnu::always_inline]] void progress(Handler& handler) noexcept {
    flush();
    const int handled = poll(handler);
    if (--until_chores_ == 0 || handled == 0) [[unlikely]]
      do_chores(handled);
  }

  template <class Handler>
  void prepare_to_sleep(Handler& handler) noexcept {
    doorbell_.ring();
    check_events();
    for (CqShard& shard : shards_) shard.cq.arm();
    // Whatever comes after arming wakes the sleeper, so there is no need to chase a busy queue.
    for (size_t left = polls_to_drain(); left != 0; --left) {
      const int handled = poll(handler);
      if (has_drained(std::max(handled, poll_later_shards())) && !advance_closing()) break;
    }
  }
  // Readable when there is work, after prepare_to_sleep().
  int fd() const noexcept { return descriptors_.fd(); }
  void sleep(int timeout_ms) const { descriptors_.sleep(timeout_ms); }
  void schedule_tick(Milliseconds delay = 1000 / ticks_per_second) noexcept;

  void drop_all(int error) noexcept;

 private:
  friend class RcChannel;
  friend class RcConnector;

  static constexpr int batch_size = 16;
  // Completions that channels may borrow room for, beyond their own shares.
  static constexpr size_t shared_completions = 2048;

  [[gnu::always_inline]] RcChannel* channel_of(uint32_t qp_number) noexcept {
    for (RcChannel& channel : by_number_.bucket(qp_number)) {
      if (channel.qp_number_ == qp_number) [[likely]]
        return &channel;
    }
    return nullptr;
  }

  // The number of completions handled. Fewer than a batch means that the CQ is empty, or that we are stuck.
  template <class Handler>
  [[gnu::always_inline]] int poll(Handler& handler) noexcept {
    using Owner = typename Handler::Owner;
    if (stuck_at_ != nullptr) [[unlikely]]
      return resume();
    const int count = ibv_poll_cq(first_cq_, batch_size, batch_.data());
    if (count <= 0) {
      if (count < 0) [[unlikely]]
        break_down(FI_EIO);
      return 0;
    }
    const ibv_wc* next = batch_.data();
    const ibv_wc* const end = next + count;
    do {
      if (handler.has_room() && handle_fast(*next, handler)) [[likely]]
        continue;
      if (!handle(static_cast<Owner&>(*events_), next, end)) [[unlikely]]
        return 0;
      handler.after_slow_path();
    } while (++next != end);
    return count;
  }

  // Changes nothing unless it succeeds.
  template <class Handler>
  [[gnu::always_inline]] bool handle_fast(const ibv_wc& completion, Handler& handler) noexcept {
    RcChannel* channel = channel_of(completion.qp_num);
    if (completion.status != IBV_WC_SUCCESS || channel == nullptr) [[unlikely]]
      return false;
    if (SendRing::is_send(completion)) {
      SendRing& ring = channel->ring_;
      if (channel->needs_attention_ || !ring.is_oldest(completion) || ring.oldest().buffer != nullptr ||
          !handler.on_sent(ring.oldest().cookie)) [[unlikely]]
        return false;
      ring.pop();
      return true;
    }
    if (completion.opcode != IBV_WC_RECV ||
        !handler.on_frame(*channel, {ReceivePool::slot_of(completion).data(), completion.byte_len}))
        [[unlikely]]
      return false;
    ReceivePool::slot_of(completion).release();
    return true;
  }

  // False if the completion has to wait for memory, and those after it with it.
  template <class Owner>
  [[gnu::noinline]] bool handle(Owner& owner, const ibv_wc* completion, const ibv_wc* end) noexcept {
    RcChannel* channel = channel_of(completion->qp_num);
    if (completion->status != IBV_WC_SUCCESS || channel == nullptr) [[unlikely]] {
      handle_failure(channel, *completion);
    } else if (SendRing::is_send(*completion)) {
      for (uint32_t count = channel->ring_.finished_by(*completion); count != 0; --count) {
        const Cookie cookie = channel->retire(true);
        if (cookie.pointer != nullptr || cookie.flags != 0) owner.on_sent(cookie, 0, 0);
      }
      if (channel->needs_attention_ || !starved_.empty()) offer_room(channel);
    } else {
      // The peer's first frame can come before the connection manager's last event.
      if (channel->state_ == State::accepting) [[unlikely]]
        connector_.establish(*channel);
      // On iWARP it can even come before the answer to our request, which says how to read it.
      if (!channel->is_answered_) [[unlikely]]
        connector_.handle_events();
      ReceivePool::Slot& slot = ReceivePool::slot_of(*completion);
      const size_t length = completion->opcode == IBV_WC_RECV ? completion->byte_len : 0;
      if (!channel->is_answered_ ||
          !owner.on_frame(*channel, {slot.data(), length}, invalidated_key(*completion))) [[unlikely]] {
        stuck_at_ = completion;
        stuck_end_ = end;
        schedule_tick();
        return false;
      }
      slot.release();
    }
    return true;
  }

  static std::optional<uint32_t> invalidated_key(const ibv_wc& completion) noexcept {
    // Soft-RoCE passes on the kernel's bit for it, which libibverbs reads as a checksum flag.
    constexpr unsigned with_invalidate = IBV_WC_WITH_INV | IBV_WC_IP_CSUM_OK;
    if ((completion.wc_flags & with_invalidate) == 0) return std::nullopt;
    return completion.invalidated_rkey;
  }
  // The most completions that one of them had.
  int poll_later_shards() noexcept;
  size_t polls_to_drain() const noexcept;
  // Counts a poll of every shard. True if all that they held when it last said so has been handled by now.
  bool has_drained(int most_handled) noexcept;
  [[gnu::cold]] int resume() noexcept;
  [[gnu::cold]] void handle_failure(RcChannel* channel, const ibv_wc& completion) noexcept;
  void offer_room(RcChannel* channel) noexcept;

  Status create_queue_pair(RcChannel& channel) noexcept;
  // These three may throw std::bad_alloc.
  Status add_shard(size_t entries);
  Result<ReceivePool*> pool_with_room(CqShard& shard);
  Status find_queues(RcChannel& channel);
  // On iWARP, a read follows each request.
  size_t work_requests(size_t requests) const noexcept {
    return domain_.device().is_iwarp() ? 2 * requests : requests;
  }
  bool make_room_for_channel(CqShard& shard) const noexcept;
  void keep_spare_for_sinks() noexcept;
  void watch(RcChannel& channel) noexcept;
  void begin_closing(RcChannel& channel) noexcept;
  [[gnu::noinline]] bool advance_closing() noexcept;
  void finish_closing(RcChannel& channel) noexcept;

  void do_chores(int handled) noexcept;
  [[gnu::noinline]] void do_rare_chores(int handled) noexcept;
  // Connection events are due, so look for them at every idle poll for a while.
  void expect_events() noexcept {
    eager_until_ = coarse_now() + 10;
    checked_at_ns_ = -1;
  }
  [[gnu::noinline]] void check_events() noexcept;
  void check_faults() noexcept;
  void tick() noexcept;
  [[gnu::cold]] void break_down(int error) noexcept;

  core::Domain& domain_;
  Events<RcChannel>* events_ = nullptr;
  unsigned until_chores_ = 1;
  // A channel is closing, or there is more than one shard.
  bool has_rare_chores_ = false;
  bool shares_receives_ = false;
  // Where handling stopped for want of memory. It goes on from there, so that nothing is lost.
  const ibv_wc* stuck_at_ = nullptr;
  const ibv_wc* stuck_end_ = nullptr;
  std::array<ibv_wc, batch_size> batch_;

  ibv_cq* first_cq_ = nullptr;
  std::list<CqShard> shards_;
  size_t spare_completions_ = shared_completions;
  BouncePool bounce_pool_{domain_};
  // On iWARP, the source and the sink of the reads that acknowledge. Nothing depends on its value.
  memory::PinnedBlock scratch_byte_;
  // Also on iWARP: locked memory that is given up when there is none left for a bounce buffer's registration.
  memory::PinnedBlock spare_for_sinks_;
  size_t open_sinks_ = 0;
  Doorbell doorbell_;
  RcMemory memory_;
  RcConnector connector_{*this, domain_};

  size_t full_polls_ = 0;
  size_t short_polls_ = 0;

  size_t channel_count_ = 0;
  // Every channel is on at least one of the first two, since one without a queue pair is connecting.
  HashIndex<RcChannel, ByNumber> by_number_;
  List<RcChannel, Ticking> ticking_;
  List<RcChannel, Starved> starved_;
  List<RcChannel, Closing> closing_;

  // The fraction of a second at the last look for events, or -1 if the next is due at once.
  long checked_at_ns_ = -1;
  Milliseconds eager_until_ = 0;
  bool tick_is_scheduled_ = false;
  bool has_failed_ = false;
  uint64_t faults_seen_ = 0;
  core::FdSet descriptors_;
  core::Timer timer_;
};

}  // namespace forkverbs::transport
