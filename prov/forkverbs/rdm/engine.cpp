// SPDX-License-Identifier: BSD-2-Clause
#include "rdm/engine.hpp"

#include "rdm/progress.hpp"
#include "rdm/target.hpp"

namespace forkverbs::rdm {
namespace {

enum EventMark : uint32_t { connection_event = 1, device_event = 2, timer_event = 4 };

// Enough for some 160 links. More make it grow.
constexpr size_t first_cq_entries = 8191;

// Under sustained traffic, the clock is read once in so many polls.
constexpr unsigned polls_per_clock_read = 32;

// Reports plain completions as any others are.
class ReporterSink {
 public:
  explicit ReporterSink(Reporter& reporter) noexcept : reporter_{reporter} {}

  static bool has_room() noexcept { return true; }
  static void keep_order() noexcept {}
  void transmitted(void* context, uint64_t flags) noexcept { reporter_.transmit_succeeded(context, flags); }
  [[gnu::always_inline]] void received(const fi_cq_tagged_entry& entry, fi_addr_t source,
                                       const std::byte* payload) noexcept {
    copy_short(entry.buf, payload, entry.len);
    reporter_.receive_succeeded(entry, source, true);
  }

 private:
  Reporter& reporter_;
};

std::optional<uint32_t> invalidated_key(const ibv_wc& completion) noexcept {
  // Soft-RoCE passes on the kernel's bit for it, which libibverbs reads as a checksum flag.
  constexpr unsigned with_invalidate = IBV_WC_WITH_INV | IBV_WC_IP_CSUM_OK;
  return (completion.wc_flags & with_invalidate) != 0 ? std::optional{completion.invalidated_rkey}
                                                      : std::nullopt;
}

Outcome outcome_of(bool was_proper) noexcept {
  return was_proper ? Outcome::handled : Outcome::offence;
}

}  // namespace

void Engine::drop_all(int error) noexcept {
  links.drop_all(error);
  connector.forget_retries();
  peers.for_each([&](Peer& peer) { operations.fail_waiting(peer, error); });
  receiver.drop_all();
}

Status Engine::open(const SocketAddress& address) noexcept {
  FV_TRY(events_.open());
  FV_TRY(timer_.open());
  FV_TRY(cq.create(domain, first_cq_entries, true));
  FV_TRY(receive_pool.create());
  FV_TRY(bounce_pool.create());
  FV_TRY(connector.open());
  FV_TRY(connector.bind(address));
  FV_TRY(events_.add(cq.fd()));
  FV_TRY(events_.add(connector.fd(), connection_event));
  FV_TRY(events_.add(domain.device().event_fd(), device_event));
  FV_TRY(events_.add(domain.device().fault_fd(), 0, core::Trigger::edge));
  return events_.add(timer_.fd(), timer_event);
}

void Engine::progress() noexcept {
  ReporterSink sink{reporter};
  progress(sink);
}

void Engine::prepare_to_sleep() noexcept {
  doorbell.ring_if_pending();
  check_events();
  cq.arm();
  ReporterSink sink{reporter};
  // Whatever comes after arming wakes the sleeper, so there is no need to chase a busy queue.
  for (size_t left = cq.capacity() / batch_size + 1; left != 0; --left) {
    if (poll(sink) == batch_size) continue;
    if (stuck_count_ != 0 || !links.has_closing() || !links.reap()) break;
  }
}

bool Engine::handle(const ibv_wc* completion, const ibv_wc* end) noexcept {
  if (SendRing::is_send(*completion)) {
    sender.complete(*completion);
  } else if (!receive(*completion)) [[unlikely]] {
    stuck_at_ = static_cast<int>(completion - batch_.data());
    stuck_count_ = static_cast<int>(end - batch_.data());
    schedule_tick();
    return false;
  }
  return true;
}

bool Engine::resume() noexcept {
  const ibv_wc* end = batch_.data() + std::exchange(stuck_count_, 0);
  for (const ibv_wc* next = &batch_[stuck_at_]; next != end; ++next) {
    if (!handle(next, end)) return false;
  }
  return true;
}

// False if the frame has to wait for memory.
inline bool Engine::receive(const ibv_wc& completion) noexcept {
  ReceivePool::Slot& slot = ReceivePool::slot_of(completion);
  const auto header = wire::load<wire::Header>(slot.data());
  Link* link = links.find(header.slot);
  if (completion.status != IBV_WC_SUCCESS || completion.opcode != IBV_WC_RECV ||
      completion.byte_len < sizeof header || link == nullptr || link->qp_number != completion.qp_num ||
      link->is_distrusted) [[unlikely]] {
    reject(completion);
    return true;
  }
  if (link->state == Link::State::accepting) [[unlikely]]
    links.establish(*link);

  Outcome outcome = Outcome::offence;
  if (std::exchange(stuck_frame_is_admitted_, false) ||
      ((header.flags & ~wire::known_flags) == 0 &&
       link->credits.admit(is_request(header.type), header.credits))) {
    link->is_held = (header.flags & wire::hold_flag) != 0;
    link->invalidated_key = invalidated_key(completion);
    outcome = dispatch(*link, header, {slot.data() + sizeof header, completion.byte_len - sizeof header});
  }
  if (outcome == Outcome::later) [[unlikely]] {
    stuck_frame_is_admitted_ = true;
    return false;
  }
  receive_pool.release(slot);
  if (outcome == Outcome::offence) [[unlikely]]
    links.distrust(*link, "a frame that is malformed or out of turn");
  if (link->has_work()) sender.pump(*link);
  return true;
}

inline Outcome Engine::dispatch(Link& link, const wire::Header& header, wire::Bytes body) noexcept {
  if (header.type != wire::Type::message) return dispatch_other(link, header, body);
  const auto message = wire::decode_message(header.flags, body);
  if (!message) [[unlikely]]
    return Outcome::offence;
  return receiver.hear_message(
      link, envelope_of(header.flags, message->tag, message->data, message->payload.size()),
      message->payload);
}

Outcome Engine::dispatch_other(Link& link, const wire::Header& header, wire::Bytes bytes) noexcept {
  const auto body = wire::decode_body(header.type, bytes);
  if (!body) return Outcome::offence;
  const wire::Details& details = body->details;
  const auto envelope = [&] {
    return envelope_of(header.flags, details.subject, details.data, details.length);
  };
  switch (header.type) {
    case wire::Type::start: return receiver.hear_start(link, envelope(), *body);
    case wire::Type::more: return receiver.hear_segment(link.assembling, body->payload);
    case wire::Type::announce: return receiver.hear_announce(link, envelope(), *body);
    case wire::Type::data: return receiver.hear_segment(link.awaiting.find(details.id), body->payload);
    case wire::Type::atomic: return hear_atomic(*this, link, header.flags, *body);
    case wire::Type::written:
    case wire::Type::was_read: return hear_notice(*this, link, header, *body);
    case wire::Type::key_query: return hear_key_query(*this, link, *body);
    case wire::Type::done: return outcome_of(sender.hear_done(link, *body));
    case wire::Type::clear: return outcome_of(sender.hear_clear(link, *body));
    default: return Outcome::handled;
  }
}

void Engine::reject(const ibv_wc& completion) noexcept {
  stuck_frame_is_admitted_ = false;
  receive_pool.release(ReceivePool::slot_of(completion));
  Link* link = links.with_qp_number(completion.qp_num);
  if (link == nullptr) return;
  if (completion.status == IBV_WC_SUCCESS || completion.status == IBV_WC_LOC_LEN_ERR) {
    links.distrust(*link, "a frame of the wrong length, or for another link");
  } else {
    links.fail(*link, FI_ECONNRESET);
  }
}

void Engine::do_chores(int handled) noexcept {
  if (links.has_closing() && handled < batch_size && stuck_count_ == 0) links.reap();
  if (handled != 0 && until_clock_read_ != 0) return;
  until_clock_read_ = polls_per_clock_read;
  check_events_if_due();
}

// At most once for each step of the coarse clock.
void Engine::check_events_if_due() noexcept {
  const Milliseconds now = coarse_now();
  if (std::exchange(last_check_, now) != now || now < eager_until_) check_events();
}

void Engine::check_events() noexcept {
  const uint32_t ready = events_.ready();
  if ((ready & device_event) != 0) domain.device().read_events();
  if (domain.device().fault_count() != faults_seen_) check_faults();
  if ((ready & connection_event) != 0) connector.handle_events();
  if ((ready & timer_event) != 0) tick();
}

void Engine::check_faults() noexcept {
  faults_seen_ = domain.device().fault_count();
  if (domain.device().is_dead()) {
    // Its descriptor may stay readable for ever.
    events_.remove(domain.device().event_fd());
    return break_down(FI_ENODEV);
  }
  for (const verbs::AsyncMarks* marks : {&cq.marks(), &receive_pool.marks()}) {
    if (const int error = marks->fatal_error(); error != 0) return break_down(error);
  }
  links.for_each([this](Link& link) {
    if (link.qp.marks().fatal_error() != 0) links.fail(link, FI_ECONNRESET);
    if (link.qp.take_stall(domain.device()) && !link.ring.empty()) links.fail(link, FI_ENETDOWN);
  });
}

void Engine::break_down(int error) noexcept {
  if (fault_ != 0) return;
  fault_ = error;
  FV_WARN(FI_LOG_EP_CTRL, "the endpoint at %s has failed (%s): close it and open another",
          connector.address().text().data(), error_text(error));
  links.for_each([&](Link& link) { links.close(link, error); });
  connector.forget_retries();
  peers.for_each([&](Peer& peer) { operations.fail_waiting(peer, error); });
  inbox.fail_all(error);
}

void Engine::schedule_tick(Milliseconds delay) noexcept {
  if (std::exchange(tick_is_scheduled_, true) && delay != 0) return;
  timer_.start(delay);
}

void Engine::tick() noexcept {
  if (!timer_.take_expiry()) return;
  tick_is_scheduled_ = false;
  const bool links_wait = links.tick();
  if (connector.retry() || links_wait || stuck_count_ != 0) schedule_tick();
}

}  // namespace forkverbs::rdm
