// SPDX-License-Identifier: BSD-2-Clause
#include "transport/verbs/rc_transport.hpp"

#include <sys/random.h>

#include "base/settings.hpp"

namespace forkverbs::transport {
namespace {

enum EventMark : uint32_t { connection_event = 1, device_event = 2, timer_event = 4 };

}  // namespace

Status RcTransport::open(const SocketAddress& address, Events<RcChannel>& events,
                         Handshake<RcChannel>& handshake) noexcept {
  // Enough for some 160 channels. More make it grow.
  constexpr size_t first_cq_entries = 8191;
  events_ = &events;
  memory_.report_to(events);
  FV_TRY(descriptors_.open());
  FV_TRY(timer_.open());
  FV_TRY(cq_.create(domain_, first_cq_entries, true));
  FV_TRY(pool_with_room());
  FV_TRY(bounce_pool_.create());
  FV_TRY(connector_.open(handshake));
  FV_TRY(connector_.bind(address));
  FV_TRY(descriptors_.add(cq_.fd()));
  FV_TRY(descriptors_.add(connector_.fd(), connection_event));
  FV_TRY(descriptors_.add(domain_.device().event_fd(), device_event));
  FV_TRY(descriptors_.add(domain_.device().fault_fd(), 0, core::Trigger::edge));
  return descriptors_.add(timer_.fd(), timer_event);
}

// It must be unique, not secret, so it need not wait for entropy on a host that has just booted.
Result<uint64_t> RcTransport::random() noexcept {
  uint64_t number = 0;
  if (getrandom(&number, sizeof number, GRND_INSECURE) < 0 &&
      TEMP_FAILURE_RETRY(getrandom(&number, sizeof number, 0)) < 0)
    return verbs::report_failure("draw a random number", errno);
  return number;
}

Result<ReceivePool*> RcTransport::pool_with_room() noexcept {
  const auto found = std::ranges::find_if(receive_pools_, &ReceivePool::takes_channels);
  if (found != receive_pools_.end()) return &*found;
  return catching([&]() -> Result<ReceivePool*> {
    std::list<ReceivePool> added;
    FV_TRY(added.emplace_back(domain_).create());
    receive_pools_.splice(receive_pools_.begin(), added);
    return &receive_pools_.front();
  });
}

Status RcTransport::create_queue_pair(RcChannel& channel) noexcept {
  FV_TRY_ASSIGN(channel.pool_, pool_with_room());
  channel.pool_->add_channel();
  cq_.grow(receive_pools_.size() * ReceivePool::max_slots + shared_completions +
           channel_count_ * (SendRing::own_share + 1));
  // Room for 192 bytes and a head. More would double the size of mlx5's work requests.
  constexpr size_t longest_inline = 216;
  ibv_qp_cap capacity{
      .max_send_wr = SendRing::depth + 1,
      .max_send_sge = 2,
      .max_inline_data = static_cast<uint32_t>(std::min(settings.inline_size, longest_inline))};
  FV_TRY(channel.qp_.create(domain_, cq_.get(), cq_.get(), channel.pool_->srq(), capacity));
  channel.qp_number_ = channel.qp_.get()->qp_num;
  // The number's last owner may still have completions in the CQ. The next try will be later than those.
  if (channel_of(channel.qp_number_) != nullptr) return fail(FI_EADDRINUSE);
  by_number_.make_room(channel_count_, [](const RcChannel& each) { return each.qp_number_; });
  by_number_.bucket(channel.qp_number_).push_back(channel);
  if (domain_.device().quirks().flushes_finished_sends) channel.ring_.signal_all();
  channel.inline_limit_ = std::min<uint32_t>(capacity.max_inline_data, Doorbell::max_inline);
  return {};
}

int RcTransport::resume() noexcept {
  for (const ibv_wc* next = std::exchange(stuck_at_, nullptr); next != stuck_end_; ++next) {
    if (!handle(*events_, next, stuck_end_)) return 0;
  }
  return batch_size;
}

void RcTransport::handle_failure(RcChannel* channel, const ibv_wc& completion) noexcept {
  const bool is_send = SendRing::is_send(completion);
  if (!is_send) ReceivePool::slot_of(completion).release();
  if (channel == nullptr) return;
  const int cause = error_of(completion.status);
  if (!is_send) return connector_.report(*channel, {cause == FI_ETRUNC ? EPROTO : FI_ECONNRESET});
  connector_.report(*channel, {cause == FI_ETIMEDOUT ? cause : FI_ECONNRESET});
  // Requests before this one had finished, unless the device never got them all.
  for (uint32_t count = channel->ring_.finished_by(completion); count != 0; --count) {
    const bool succeeded = count > 1 && !channel->is_broken_;
    const int error = count > 1 || completion.status == IBV_WC_WR_FLUSH_ERR ? channel->error_ : cause;
    events_->on_sent(channel->retire(succeeded), succeeded ? 0 : error, succeeded ? 0 : completion.status);
  }
}

// To `channel`, if there is one, and to those that waited for a bounce buffer.
void RcTransport::offer_room(RcChannel* channel) noexcept {
  if (channel != nullptr) {
    channel->return_room();
    if (std::exchange(channel->is_blocked_, false)) events_->on_room(*channel);
  }
  while (!starved_.empty() && bounce_pool_.has_free()) {
    RcChannel& starved = starved_.front();
    starved_.pop_front();
    events_->on_room(starved);
  }
}

void RcTransport::watch(RcChannel& channel) noexcept {
  enlist<RcChannel, Ticking>(ticking_, channel);
  schedule_tick();
}

void RcTransport::begin_closing(RcChannel& channel) noexcept {
  closing_.push_back(channel);
  until_chores_ = 1;
  watch(channel);
}

// Takes each closing channel a step further. Call it when the CQ was just empty. True if any moved.
bool RcTransport::advance_closing() noexcept {
  using Step = RcChannel::CloseStep;
  // A device that has failed may never flush.
  constexpr unsigned flush_ticks = 2 * ticks_per_second;
  if (stuck_at_ != nullptr) return false;
  bool moved = false;
  for_each_item(closing_, [&](RcChannel& channel) {
    if (channel.close_step_ == Step::flushing) {
      if (!channel.is_idle() && !channel.is_broken_ && channel.silent_ticks_ < flush_ticks) return;
      channel.close_step_ = Step::flushed;
    } else if (channel.close_step_ == Step::flushed) {
      channel.destroy_queue_pair();
    } else {
      finish_closing(channel);
    }
    moved = true;
  });
  if (moved) offer_room(nullptr);
  return moved;
}

void RcTransport::finish_closing(RcChannel& channel) noexcept {
  while (!channel.is_idle()) events_->on_sent(channel.retire(false), channel.error_, 0);
  // In a child the pool is the parent's, and is about to go.
  if (channel.pool_ != nullptr && domain_.is_current()) channel.pool_->remove_channel(channel.reserved_);
  --channel_count_;
  events_->on_closed(channel);
}

void RcTransport::drop_all(int error) noexcept {
  // All stop before the owner hears of any, so that it posts nothing more.
  const auto stop = [&](RcChannel& channel) {
    // A bind that has yet to run would leave a window behind.
    if (channel.qp_ && !channel.is_idle() && domain_.is_current()) channel.qp_.flush();
    channel.destroy_queue_pair();
    if (std::exchange(channel.state_, State::closing) != State::closing) channel.error_ = error;
    enlist<RcChannel, Closing>(closing_, channel);
  };
  by_number_.for_each(stop);
  for_each_item(ticking_, stop);
  while (!closing_.empty()) finish_closing(closing_.front());
}

void RcTransport::do_chores(int handled) noexcept {
  // Under sustained traffic, the clock is read once in so many polls.
  constexpr unsigned polls_per_clock_read = 32;
  until_chores_ = polls_per_clock_read;
  if (!closing_.empty()) [[unlikely]] {
    until_chores_ = 1;
    if (handled < batch_size) advance_closing();
  }
  // At most once for each step of the coarse clock.
  if (coarse_time().tv_nsec != checked_at_ns_) [[unlikely]]
    check_events();
}

void RcTransport::check_events() noexcept {
  checked_at_ns_ = coarse_now() < eager_until_ ? -1 : coarse_time().tv_nsec;
  const uint32_t ready = descriptors_.ready();
  if ((ready & device_event) != 0) domain_.device().read_events();
  if (domain_.device().fault_count() != faults_seen_) check_faults();
  if ((ready & connection_event) != 0) connector_.handle_events();
  if ((ready & timer_event) != 0) tick();
}

void RcTransport::check_faults() noexcept {
  faults_seen_ = domain_.device().fault_count();
  if (domain_.device().is_dead()) {
    // Its descriptor may stay readable for ever.
    descriptors_.remove(domain_.device().event_fd());
    return break_down(FI_ENODEV);
  }
  if (const int error = cq_.marks().fatal_error(); error != 0) return break_down(error);
  for (const ReceivePool& pool : receive_pools_) {
    if (const int error = pool.marks().fatal_error(); error != 0) return break_down(error);
  }
  by_number_.for_each([this](RcChannel& channel) {
    if (channel.qp_.marks().fatal_error() != 0) connector_.report(channel, {FI_ECONNRESET});
    if (channel.qp_.take_stall(domain_.device()) && !channel.is_idle())
      connector_.report(channel, {FI_ENETDOWN});
  });
}

void RcTransport::break_down(int error) noexcept {
  if (!std::exchange(has_failed_, true)) events_->on_fault(error);
}

void RcTransport::schedule_tick(Milliseconds delay) noexcept {
  if (!std::exchange(tick_is_scheduled_, true) || delay == 0) timer_.start(delay);
}

void RcTransport::tick() noexcept {
  if (!timer_.take_expiry()) return;
  tick_is_scheduled_ = false;
  for_each_item(ticking_, [this](RcChannel& channel) {
    ++channel.silent_ticks_;
    if (channel.state_ < State::established) return connector_.tick(channel);
    if (channel.is_broken_) connector_.report(channel, {FI_EIO});
    if (channel.state_ == State::established) channel.Hook<Ticking>::unlink();
  });
  if (events_->on_tick() || !ticking_.empty() || stuck_at_ != nullptr) schedule_tick();
}

}  // namespace forkverbs::transport
