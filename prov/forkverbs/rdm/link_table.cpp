// SPDX-License-Identifier: BSD-2-Clause
#include "rdm/link_table.hpp"

#include "base/settings.hpp"
#include "rdm/engine.hpp"

namespace forkverbs::rdm {
namespace {

// A link that waits on a silent peer posts a marker, which a dead host fails to acknowledge.
constexpr unsigned keepalive_ticks = 2 * Engine::ticks_per_second;
// A device that has failed may never flush.
constexpr unsigned flush_ticks = 2 * Engine::ticks_per_second;

}  // namespace

Link* LinkTable::with_qp_number(uint32_t number) const noexcept {
  Link* found = nullptr;
  for_each([&](Link& link) {
    if (link.qp_number == number && (found == nullptr || link.qp)) found = &link;
  });
  return found;
}

Result<Link*> LinkTable::make(PeerRef peer) noexcept {
  std::unique_ptr<Link> link{new (std::nothrow) Link};
  const auto slot = link ? links_.insert(*link) : std::nullopt;
  if (!slot) return forkverbs::fail(FI_ENOMEM);
  link->peer = std::move(peer);
  link->slot = *slot;
  link->ring.set_slot(*slot);
  watch(*link);
  return link.release();
}

Status LinkTable::create_queue_pair(Link& link) noexcept {
  const size_t completions = ReceivePool::max_slots + shared_room + size() * (SendRing::own_share + 1);
  engine_.cq.grow(completions);

  constexpr size_t longest_inline = sizeof(wire::Header) + wire::max_message_prefix + max_inject;
  ibv_qp_cap capacity{
      .max_send_wr = SendRing::depth + 1,
      .max_send_sge = 2,
      .max_inline_data = static_cast<uint32_t>(std::min(settings.inline_size, longest_inline))};
  FV_TRY(link.qp.create(engine_.domain, engine_.cq.get(), engine_.cq.get(), engine_.receive_pool.srq(),
                        capacity));
  link.qp_number = link.qp.get()->qp_num;
  if (engine_.domain.device().quirks().flushes_finished_sends) link.ring.signal_all();
  link.inline_limit = std::min<uint32_t>(capacity.max_inline_data, Doorbell::max_inline);
  constexpr size_t longest_head = longest_inline - max_inject;
  if (link.inline_limit >= longest_head)
    link.plain_bound = std::min(link.inline_limit - longest_head, max_inject) + 1;
  return {};
}

void LinkTable::establish(Link& link) noexcept {
  link.state = Link::State::established;
  link.quiet_for = 0;
  link.probe = {};
  link.credits.open();
  link.is_held = (link.peer_hello.flags & wire::starts_held) != 0;
  link.ring.set_allowance(SendRing::own_share);
  // The far end of a link to ourselves carries no request, but may owe news of a hold.
  if (link.is_own_echo) return engine_.sender.pump(link);

  Peer& peer = *link.peer;
  if (peer.link != nullptr && peer.link != &link) close(*peer.link, FI_ECONNRESET);
  peer.link = &link;
  peer.failing_for = 0;
  peer.has_turned_away = false;
  peer.error_for_retry = 0;
  engine_.sender.pump(link);
}

bool LinkTable::borrow_room(Link& link) noexcept {
  if (link.ring.allowance() != SendRing::own_share || room_ < loan) return false;
  room_ -= loan;
  link.ring.set_allowance(SendRing::depth);
  return true;
}

void LinkTable::close(Link& link, int error) noexcept {
  if (link.is_closing()) return;
  engine_.doorbell.ring_if_pending();
  // Its completion tells which unsignalled requests had finished.
  if (!link.ring.empty() && !link.is_broken) engine_.doorbell.post_marker(link);
  link.qp.disconnect(link.id);
  link.id = {};
  link.probe = {};

  if (link.ring.allowance() == SendRing::depth) room_ += loan;
  link.ring.set_allowance(0);
  link.state = Link::State::flushing;
  link.error = error;
  link.quiet_for = 0;
  if (link.carries_requests()) link.peer->link = nullptr;
  for (Operation& operation : link.operations) operation.leave_queue();
  closing_.push_back(link);
  watch(link);
}

void LinkTable::fail(Link& link, int error) noexcept {
  if (link.is_closing()) return;
  const bool carried_requests = link.carries_requests();
  if (!link.operations.empty() || error != FI_ECONNRESET) {
    FV_WARN(FI_LOG_EP_CTRL, "lost the link to %s (%s): its transfers fail, and the next send connects again",
            link.peer->address.text().data(), error_text(error));
  }
  close(link, error);
  if (carried_requests) engine_.operations.fail_waiting(*link.peer, error);
}

void LinkTable::distrust(Link& link, const char* offence) noexcept {
  if (std::exchange(link.is_distrusted, true)) return;
  FV_WARN(FI_LOG_EP_DATA, "%s sent %s: check that it runs a sound copy of forkverbs",
          link.peer->address.text().data(), offence);
  fail(link, EPROTO);
}

bool LinkTable::reap() noexcept {
  bool moved = false;
  for (auto next = closing_.begin(); next != closing_.end();) {
    Link& link = *next++;
    if (link.state == Link::State::flushing) {
      if (!link.ring.empty() && !link.is_broken && link.quiet_for < flush_ticks) continue;
      link.state = Link::State::flushed;
    } else if (link.state == Link::State::flushed) {
      link.windows.end_all();
      link.qp.destroy();
      link.state = Link::State::destroyed;
    } else {
      destroy(link);
      engine_.receive_pool.replace_lost_slots();
    }
    moved = true;
  }
  if (!moved) return false;
  engine_.sender.feed_starved();
  engine_.receiver.review_hold();
  return true;
}

void LinkTable::destroy(Link& link) noexcept {
  engine_.operations.fail_begun(link);
  links_.erase(link.slot);
  delete &link;
}

void LinkTable::drop_all(int error) noexcept {
  for_each([&](Link& link) {
    // A bind that has yet to run would leave a window behind.
    if (link.qp && !link.ring.empty() && engine_.domain.is_current()) link.qp.flush();
    link.windows.end_all();
    link.qp.destroy();
    link.state = Link::State::destroyed;
    link.error = error;
    if (link.carries_requests()) link.peer->link = nullptr;
    destroy(link);
  });
}

void LinkTable::start_watching(Link& link) noexcept {
  watched_.push_back(link);
  engine_.schedule_tick();
}

bool LinkTable::tick() noexcept {
  for (auto next = watched_.begin(); next != watched_.end();) {
    Link& link = *next++;
    ++link.quiet_for;
    if (link.state == Link::State::established) {
      tick_established(link);
    } else if (!link.is_closing()) {
      engine_.connector.tick(link);
    }
  }
  return !watched_.empty();
}

void LinkTable::tick_established(Link& link) noexcept {
  // It may have stopped for want of memory, which no completion will cure.
  engine_.sender.pump(link);
  if (link.is_broken) return fail(link, FI_EIO);
  // A transmit that was turned away for want of credit waits too, though it is in no queue.
  const bool waits =
      link.awaiting.size() != 0 || link.assembling != nullptr || link.has_work() || !link.credits.can_spend();
  if (!waits) {
    link.quiet_for = 0;
    link.Hook<Watched>::unlink();
  } else if (link.quiet_for >= keepalive_ticks && link.ring.has_room()) {
    link.quiet_for = 0;
    engine_.doorbell.post_marker(link);
  }
}

}  // namespace forkverbs::rdm
