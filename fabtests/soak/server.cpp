// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/soak/server.hpp"

#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>
#include <unistd.h>

#include <deque>
#include <thread>

#include "fabtests/common/sleep.hpp"
#include "fabtests/soak/footprint.hpp"

namespace fabtests::soak {
namespace {

// Fewer than a burst, so that many messages come before their receives.
constexpr size_t posted_receives = 3;
// Whether the server is idle for too long is for its clients to say.
constexpr double idle_seconds = 1e6;

// Receives that are taken in the order in which they were posted, which is the order of matching.
class Inbox {
 public:
  explicit Inbox(const Domain& domain) : buffer_(domain, posted_receives * largest_message) {}

  // Calls handle(receive, data) for each, until that returns false.
  template <class Handle>
  void run(Endpoint& endpoint, Handle handle) {
    for (size_t i = 0; i < posted_receives; ++i) post(endpoint, i);
    for (size_t i = 0;; i = (i + 1) % posted_receives) {
      await_asleep(endpoint, receives_[i], "a message", Deadline(idle_seconds));
      if (!handle(receives_[i], room(i).part(0, receives_[i].length))) return;
      post(endpoint, i);
    }
  }

 private:
  Slice room(size_t i) const { return buffer_.slice(i * largest_message, largest_message); }

  void post(Endpoint& endpoint, size_t i) {
    const Slice into = room(i);
    if (endpoint.domain().type() == FI_EP_MSG) return endpoint.post_receive(receives_[i], into);
    receives_[i] = {};
    check(fi_trecv(endpoint.get(), into.data, into.size, into.desc, FI_ADDR_UNSPEC, 0, ~uint64_t{0},
                   &receives_[i]),
          "fi_trecv");
  }

  Buffer buffer_;
  std::array<Operation, posted_receives> receives_;
};

void enter(Ledger& ledger, const Label& label, Slice data) {
  Stream& stream = ledger.stream_of(label);
  require(stream.turn == label.turn, "a message came from a stream that ended long ago");
  require(label.sequence >= stream.seen, "a message was repeated or reordered");
  require(label.sequence == stream.seen || stream.is_doomed, "a message was lost or reordered");
  check_pattern(data, ledger.pattern_of(label, data.size), "a message");
  stream.seen = label.sequence + 1;
  if (label.sequence == stream.received) ++stream.received;
  ++ledger.received;
  ledger.bytes += data.size;
}

// A child may be gone. If it is not, it misses its echo and says so.
void settle_echo(Ledger& ledger, size_t seat, long error) {
  if (error != 0 && !is_for_children(seat)) fail("an echo", error);
  ++(error == 0 ? ledger.sent : ledger.failed);
}

// The address vector's entries for the streams that are not over.
class AddressBook {
 public:
  explicit AddressBook(const Domain& domain) : domain_(domain) {}

  fi_addr_t find(const Stream& stream, const Label& label) {
    // A child's port may have passed to another.
    for (Entry& entry : entries_) {
      if (entry.stream == nullptr || (!entry.stream->is_over && entry.stream->turn == entry.turn)) continue;
      check(fi_av_remove(domain_.av(), &entry.index, 1, 0), "fi_av_remove");
      entry = {};
    }
    Entry& entry = entries_[label.seat];
    if (entry.stream == nullptr) entry = {&stream, label.turn, domain_.insert(stream.address)};
    return entry.index;
  }

 private:
  struct Entry {
    const Stream* stream = nullptr;
    uint32_t turn = 0;
    fi_addr_t index = FI_ADDR_NOTAVAIL;
  };

  const Domain& domain_;
  std::array<Entry, seat_count> entries_;
};

void serve_rdm(Ledger& ledger, Endpoint& endpoint, Inbox& inbox) {
  AddressBook book(endpoint.domain());
  inbox.run(endpoint, [&](const Operation& receive, Slice data) {
    if (receive.error != 0) {
      ++ledger.failed;
      return true;
    }
    const Label label = Label::of(receive.tag);
    enter(ledger, label, data);
    const Stream& stream = ledger.stream_of(label);
    if (stream.is_over) return true;
    const fi_addr_t to = book.find(stream, label);
    Operation echo;
    check(fi_tsend(endpoint.get(), data.data, data.size, data.desc, to, receive.tag, &echo), "fi_tsend");
    settle_echo(ledger, label.seat, await_asleep(endpoint, echo, "an echo"));
    return true;
  });
}

void serve_connection(Ledger& ledger, const Domain& domain, const fi_info& request, uint8_t seat,
                      Inbox& inbox) {
  Label label{seat, ledger.current_turn[seat], 0};
  Endpoint endpoint(domain, with_wait_fd, &request);
  if (fi_accept(endpoint.get(), nullptr, 0) != 0 || next_event(domain, endpoint.eq()).error != 0) {
    ++ledger.failed;
    return;
  }
  inbox.run(endpoint, [&](const Operation& receive, Slice data) {
    if (receive.error != 0) return false;
    enter(ledger, label, data);
    ++label.sequence;
    Operation echo;
    const ssize_t refusal = fi_send(endpoint.get(), data.data, data.size, data.desc, 0, &echo);
    settle_echo(ledger, seat, refusal != 0 ? refusal : await_asleep(endpoint, echo, "an echo"));
    return true;
  });
}

[[noreturn]] void serve_msg(Ledger& ledger, const Domain& domain, const Listener& listener, uint8_t seat,
                            Inbox& inbox) {
  for (;;) {
    const Event event = next_event(domain, listener.eq(), Deadline(idle_seconds));
    if (!event.request) fail("listening", event.error);
    ledger.child_connections += is_for_children(seat) ? 1 : 0;
    serve_connection(ledger, domain, *event.request, seat, inbox);
    ledger.child_connections -= is_for_children(seat) ? 1 : 0;
  }
}

}  // namespace

Domain open_domain(Options options, fi_ep_type type) {
  options.type = type;
  options.caps = type == FI_EP_RDM ? FI_TAGGED : FI_MSG;
  return Domain(options);
}

void serve(const Options& options, Ledger& ledger, const Channel& channel) {
  const Domain rdm = open_domain(options, FI_EP_RDM);
  const Domain msg = open_domain(options, FI_EP_MSG);
  const auto start = [&](const char* who, auto body) {
    std::thread([&ledger, who, body] { ledger.guard(who, body); }).detach();
  };

  Endpoint endpoint(rdm, with_wait_fd);
  Inbox rdm_inbox(rdm);
  ledger.rdm_server = endpoint.name();
  start("the RDM server", [&] { serve_rdm(ledger, endpoint, rdm_inbox); });

  std::deque<Listener> listeners;
  std::deque<Inbox> inboxes;
  for (uint8_t seat = 0; seat < seat_count; ++seat) {
    if (type_of_lane(seat / 2) != FI_EP_MSG) continue;
    const Listener* listener = &listeners.emplace_back(msg);
    Inbox* inbox = &inboxes.emplace_back(msg);
    ledger.listeners[seat] = listener->name();
    start("the MSG server", [&, listener, seat, inbox] { serve_msg(ledger, msg, *listener, seat, *inbox); });
  }

  // Its threads use all of the above, so it never returns or unwinds.
  ledger.guard("the server", [&] {
    for (channel.notify();; channel.send(Footprint::now())) {
      while (!channel.readable(-1)) continue;
      channel.await();
    }
  });
  _exit(1);
}

}  // namespace fabtests::soak
