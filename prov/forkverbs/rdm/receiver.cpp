// SPDX-License-Identifier: BSD-2-Clause
#include "rdm/receiver.hpp"

#include "base/settings.hpp"
#include "rdm/engine.hpp"
#include "rdm/rdma.hpp"

namespace forkverbs::rdm {
namespace {

using Awaits = Operation::Awaits;

size_t footprint(const Arrival& arrival) noexcept {
  return sizeof arrival + arrival.payload.footprint();
}

}  // namespace

Outcome Receiver::hear_message(Link& link, const Envelope& envelope, wire::Bytes payload) noexcept {
  Inbox& inbox = engine_.inbox;
  Receive* posted = inbox.find(envelope, link.peer->index);
  if (posted == nullptr) return keep_message(link, envelope, payload);
  Receive* receive = inbox.take(*posted, envelope.length);
  if (receive == nullptr) [[unlikely]]
    return Outcome::later;
  scatter(receive->iov(), 0, payload.data(), payload.size());
  inbox.complete(*receive, envelope, *link.peer);
  return Outcome::handled;
}

Outcome Receiver::keep_message(Link& link, const Envelope& envelope, wire::Bytes payload) noexcept {
  Arrival* arrival = keep(link, envelope, payload.size());
  if (arrival == nullptr) return Outcome::later;
  arrival->payload.write(0, payload);
  return heeds_hold(link) ? Outcome::handled : Outcome::offence;
}

Outcome Receiver::hear_start(Link& link, const Envelope& envelope, const wire::Body& body) noexcept {
  if (link.assembling != nullptr) return Outcome::offence;
  Operation* inbound = open_inbound(link, envelope, body.details.id, true);
  if (inbound == nullptr) return Outcome::later;
  inbound->awaits = Awaits::data;
  link.assembling = inbound;
  if (inbound->arrival != nullptr && !heeds_hold(link)) return Outcome::offence;
  if (body.payload.size() < envelope.length) engine_.links.watch(link);
  return hear_segment(inbound, body.payload);
}

Outcome Receiver::hear_announce(Link& link, const Envelope& envelope, const wire::Body& body) noexcept {
  // Its data can no longer be had, and its sender gets an error.
  if (link.is_closing()) return Outcome::handled;
  if (link.announced == wire::max_announced) return Outcome::offence;
  Operation* inbound = open_inbound(link, envelope, body.details.id, false);
  if (inbound == nullptr) return Outcome::later;
  std::copy(body.ranges.begin(), body.ranges.end(), inbound->ranges.begin());
  inbound->range_count = inbound->resolved_ranges = static_cast<uint8_t>(body.ranges.size());
  inbound->uses_windows = (body.details.options & wire::invalidate_option) != 0 && body.ranges.size() == 1 &&
                          engine_.domain.pd().has_windows();
  inbound->awaits = Awaits::receive;
  ++link.announced;
  if (inbound->receive != nullptr) fetch(*inbound);
  return Outcome::handled;
}

Outcome Receiver::hear_segment(Operation* inbound, wire::Bytes payload) noexcept {
  if (inbound == nullptr || inbound->awaits != Awaits::data ||
      payload.size() > inbound->length - inbound->offset) {
    return Outcome::offence;
  }
  if (inbound->receive != nullptr)
    scatter(inbound->receive->iov(), inbound->offset, payload.data(), payload.size());
  if (inbound->arrival != nullptr) inbound->arrival->payload.write(inbound->offset, payload);
  inbound->offset += payload.size();
  if (inbound->offset == inbound->length) {
    inbound->awaits = Awaits::nothing;
    engine_.operations.settle(*inbound);
  }
  return Outcome::handled;
}

// Matches the message now, so that its place in the order is kept however long its data takes.
Operation* Receiver::open_inbound(Link& link, const Envelope& envelope, uint32_t peer_id,
                                  bool is_eager) noexcept {
  Operation* inbound = engine_.operations.make_inbound(link, peer_id);
  if (inbound == nullptr) return nullptr;
  if (Receive* posted = engine_.inbox.find(envelope, link.peer->index)) {
    inbound->receive = engine_.inbox.take(*posted, envelope.length);
  } else {
    inbound->arrival = keep(link, envelope, is_eager ? envelope.length : 0);
    if (inbound->arrival != nullptr) inbound->arrival->inbound = inbound;
  }
  if (inbound->receive == nullptr && inbound->arrival == nullptr) {
    engine_.operations.withdraw(*inbound);
    return nullptr;
  }
  inbound->flags = envelope.flags;
  inbound->subject = envelope.tag;
  inbound->data = envelope.data;
  inbound->length = inbound->message_length = envelope.length;
  return inbound;
}

Arrival* Receiver::keep(Link& link, const Envelope& envelope, size_t bytes) noexcept {
  Arrival* arrival = arrivals_.create();
  if (arrival == nullptr) return nullptr;
  if (!arrival->payload.allocate(engine_.chunks, bytes)) {
    arrivals_.destroy(arrival);
    return nullptr;
  }
  arrival->envelope = envelope;
  arrival->sender = link.peer;
  arrival->label = {link.peer->index, envelope.tag};
  queue(envelope.flags).push(*arrival);

  kept_bytes_ += footprint(*arrival);
  if (kept_bytes_ > settings.unexpected_limit && hold_flag_ == 0) [[unlikely]] {
    hold_flag_ = wire::hold_flag;
    ++hold_number_;
  }
  return arrival;
}

bool Receiver::hold_from_the_start(Link& link) const noexcept {
  if (hold_flag_ == 0) return false;
  link.hold_number = hold_number_;
  link.kept_despite_hold = wire::window;
  return true;
}

// A peer learns of a hold no later than it gets its next credits, so one window is all that it can send.
bool Receiver::heeds_hold(Link& link) const noexcept {
  if (hold_flag_ == 0) [[likely]]
    return true;
  if (std::exchange(link.hold_number, hold_number_) != hold_number_) link.kept_despite_hold = 0;
  return ++link.kept_despite_hold <= wire::window;
}

// An announced message has its receive, or has been discarded.
void Receiver::fetch(Operation& inbound) noexcept {
  Link& link = *inbound.link;
  if (link.is_closing()) return;
  --link.announced;
  inbound.awaits = Awaits::nothing;
  const Receive* receive = inbound.receive;
  inbound.length = receive != nullptr ? std::min(inbound.length, receive->capacity) : 0;
  inbound.step = inbound.range_count != 0 ? Operation::Step::read : Operation::Step::clear;

  if (inbound.length == 0 || inbound.step != Operation::Step::read) return start_fetching(inbound, {});

  // Only what the message will fill is pinned.
  std::array<iovec, max_parts> filled{};
  for_each_piece(receive->iov(), 0, inbound.length, [&](size_t part, std::byte* start, size_t length) {
    filled[part] = {start, length};
  });
  const Status attached =
      attach_buffers(engine_, inbound, {filled.data(), receive->part_count}, receive->descriptors.data(),
                     BufferUse::write, wire::max_payload + 1);
  if (!attached || !inbound.pins.has_missing()) return start_fetching(inbound, attached);

  inbound.awaits = Awaits::pins;
  inbound.engine = &engine_;
  inbound.buffers = inbound.iov();
  inbound.finish = [](core::PinRequest& request, const Status& pinned) noexcept {
    auto& waiting = static_cast<Operation&>(request);
    Engine& engine = *waiting.engine;
    Link& its_link = *waiting.link;
    if (its_link.is_closing()) return;
    waiting.awaits = Awaits::nothing;
    take_keys(waiting);
    engine.receiver.start_fetching(waiting, pinned);
    engine.sender.pump(its_link);
  };
  engine_.domain.pin_soon(inbound);
}

void Receiver::start_fetching(Operation& inbound, const Status& attached) noexcept {
  if (!attached) {
    engine_.inbox.fail(*std::exchange(inbound.receive, nullptr), -attached.error());
    inbound.verdict = wire::Verdict::denied;
    inbound.length = 0;
  }
  if (inbound.length != 0) inbound.link->replies.push_back(inbound);
  engine_.operations.settle(inbound);
}

void Receiver::deliver(Arrival& arrival, Receive* receive) noexcept {
  Operation* inbound = arrival.inbound;
  if (receive != nullptr) {
    arrival.payload.copy_to(receive->iov(), inbound != nullptr ? inbound->offset : arrival.envelope.length);
    if (inbound == nullptr) engine_.inbox.complete(*receive, arrival.envelope, *arrival.sender);
  }
  if (inbound != nullptr) {
    inbound->arrival = nullptr;
    inbound->receive = receive;
  }
  forget(arrival);
  if (inbound != nullptr && inbound->awaits == Awaits::receive) {
    Link& link = *inbound->link;
    fetch(*inbound);
    engine_.sender.pump(link);
  }
  review_hold();
}

void Receiver::review_hold() noexcept {
  if (hold_flag_ != 0 && kept_bytes_ <= settings.unexpected_limit / 2) [[unlikely]]
    end_hold();
}

void Receiver::end_hold() noexcept {
  hold_flag_ = 0;
  engine_.links.for_each([this](Link& link) {
    link.owes_news = true;
    engine_.sender.pump(link);
  });
}

void Receiver::claim(Arrival& arrival, void* context) noexcept {
  queue(arrival.envelope.flags).remove(arrival);
  arrival.is_claimed = true;
  arrival.claimed_by = context;
  claimed_.push_back(arrival);
}

Arrival* Receiver::claimed_by(void* context) noexcept {
  for (UnexpectedQueue::Entry& entry : claimed_) {
    if (auto& arrival = static_cast<Arrival&>(entry); arrival.claimed_by == context) return &arrival;
  }
  return nullptr;
}

void Receiver::finish(Operation& inbound) noexcept {
  Link& link = *inbound.link;
  if (link.assembling == &inbound) link.assembling = nullptr;
  if (Receive* receive = std::exchange(inbound.receive, nullptr)) {
    const Envelope envelope{inbound.flags, inbound.subject, inbound.data, inbound.message_length};
    inbound.error == 0 ? engine_.inbox.complete(*receive, envelope, *link.peer)
                       : engine_.inbox.fail(*receive, inbound.error);
  } else if (Arrival* arrival = std::exchange(inbound.arrival, nullptr)) {
    arrival->inbound = nullptr;
    if (inbound.error != 0) forget(*arrival);
  }
}

void Receiver::forget(Arrival& arrival) noexcept {
  if (!arrival.is_claimed) queue(arrival.envelope.flags).remove(arrival);
  kept_bytes_ -= footprint(arrival);
  arrival.payload.release(engine_.chunks);
  arrivals_.destroy(&arrival);
}

void Receiver::relabel(const Peer& peer) noexcept {
  for (UnexpectedQueue* waiting : {&tagged_, &untagged_}) {
    bool changed = false;
    waiting->for_each([&](UnexpectedQueue::Entry& entry) {
      if (static_cast<Arrival&>(entry).sender != &peer) return;
      entry.label.source = peer.index;
      changed = true;
    });
    if (changed) waiting->labels_changed();
  }
}

void Receiver::drop_all() noexcept {
  const auto drop = [this](UnexpectedQueue::Entry& entry) { forget(static_cast<Arrival&>(entry)); };
  tagged_.for_each(drop);
  untagged_.for_each(drop);
  while (!claimed_.empty()) drop(claimed_.front());
}

}  // namespace forkverbs::rdm
