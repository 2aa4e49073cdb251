// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "base/clock.hpp"
#include "core/timer.hpp"
#include "transport/verbs/hardware_cq.hpp"
#include "rdm/connector.hpp"
#include "rdm/doorbell.hpp"
#include "rdm/operation_pool.hpp"
#include "rdm/receiver.hpp"
#include "rdm/sender.hpp"

namespace forkverbs::rdm {

// An RDM endpoint's live state: its parts, which know one another through it, and the progress that drives
// them. A child throws its parent's away and builds another.
class Engine {
 public:
  static constexpr unsigned ticks_per_second = 4;

  Engine(core::Domain& owner, Reporter& reports, Inbox& receives) noexcept
      : domain{owner}, reporter{reports}, inbox{receives} {}
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  ~Engine() { drop_all(FI_ECANCELED); }

  // Ends every link, and fails all that is in flight.
  void drop_all(int error) noexcept;

  Status open(const SocketAddress& address) noexcept;

  // Readable when there is work, after prepare_to_sleep().
  const core::FdSet& events() const noexcept { return events_; }

  void progress() noexcept;
  // In progress.hpp, which also says what a sink is.
  template <class Sink>
  void progress(Sink& sink) noexcept;
  void prepare_to_sleep() noexcept;

  // Timeouts are counted in ticks, which need progress, so that our own absence is not held against a peer.
  void schedule_tick(Milliseconds delay = 1000 / ticks_per_second) noexcept;

  // Connection events are due, so look for them at every idle poll for a while.
  void expect_events() noexcept { eager_until_ = coarse_now() + 10; }

  // The positive error that ended the endpoint's use, or zero.
  int fault() const noexcept { return fault_; }
  [[gnu::cold]] void break_down(int error) noexcept;

  core::Domain& domain;
  Reporter& reporter;
  Inbox& inbox;
  bool is_rma_target = false;
  bool wants_rma_notices = false;

  transport::HardwareCq cq;
  ReceivePool receive_pool{domain};
  BouncePool bounce_pool{domain};
  Payload::Pool chunks;
  PeerTable peers;
  Connector connector{*this};
  LinkTable links{*this};
  Doorbell doorbell{links};
  OperationPool operations{*this};
  Sender sender{*this};
  Receiver receiver{*this};

 private:
  static constexpr int batch_size = 16;

  // The number of completions handled. Fewer than a batch means that the CQ is empty, or that we are stuck.
  template <class Sink>
  int poll(Sink& sink) noexcept;
  template <class Sink>
  bool handle_fast(const ibv_wc& completion, Sink& sink) noexcept;
  template <class Sink>
  bool end_send_fast(const ibv_wc& completion, Sink& sink) noexcept;
  template <class Sink>
  bool receive_fast(const ibv_wc& completion, Sink& sink) noexcept;
  template <uint8_t flags, class Sink>
  bool match_fast(const ibv_wc& completion, const std::byte* frame, Sink& sink) noexcept;

  // These two return false if a completion has to wait for memory, and those after it with it.
  [[gnu::noinline]] bool handle(const ibv_wc* completion, const ibv_wc* end) noexcept;
  [[gnu::cold]] bool resume() noexcept;
  bool receive(const ibv_wc& completion) noexcept;
  Outcome dispatch(Link& link, const wire::Header& header, wire::Bytes body) noexcept;
  Outcome dispatch_other(Link& link, const wire::Header& header, wire::Bytes bytes) noexcept;
  [[gnu::cold]] void reject(const ibv_wc& completion) noexcept;
  void do_chores(int handled) noexcept;
  void check_events_if_due() noexcept;
  void check_events() noexcept;
  void check_faults() noexcept;
  void tick() noexcept;

  std::array<ibv_wc, batch_size> batch_;
  // Where handling stopped for want of memory. It goes on from there, so that nothing is lost.
  int stuck_at_ = 0;
  int stuck_count_ = 0;
  bool stuck_frame_is_admitted_ = false;
  size_t burst_ = 0;
  unsigned until_clock_read_ = 1;
  Milliseconds last_check_ = 0;
  Milliseconds eager_until_ = 0;
  bool tick_is_scheduled_ = false;
  uint64_t faults_seen_ = 0;
  int fault_ = 0;
  core::FdSet events_;
  core::Timer timer_;
};

}  // namespace forkverbs::rdm
