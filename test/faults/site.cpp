// SPDX-License-Identifier: BSD-2-Clause
#include "test/faults/site.hpp"

#include <rdma/fi_tagged.h>
#include <unistd.h>

namespace faults {
namespace {

// A NIC sends all that is queued again and again while the receiver is not ready, and Soft-RoCE is the
// processor.
constexpr size_t connection_depth = 16;

// Orders are numbered so that a late report, even from before a fork, matches no other.
uint64_t next_order_number() {
  static uint32_t count = 0;
  return static_cast<uint64_t>(getpid()) << 32 | ++count;
}

void in_child_after_use(Site& site, bool device_survives, const std::function<void()>& body) {
  Pair pair(site.domain());
  exchange(pair.client(), pair.server(), 1, 1);
  Child child([&](const Channel&) { body(); });
  child.channel().readable(-1);
  child.join();
  if (device_survives) exchange(pair.client(), pair.server(), 1, 2);
}

}  // namespace

Site::Site(const Options& options)
    : domain_(options), memory_(domain_, 2 * large_size + variants, any_access) {
  fill_pattern(memory_.slice(), 0);
  if (is_rdm()) endpoint_.emplace(domain_, with_wait_fd);
}

void note_start(Operation& operation, ssize_t result) {
  operation = {.done = result != 0, .error = static_cast<int>(-result)};
}

void expect_letter(Endpoint& endpoint, Operation& operation, Slice into, uint64_t tag) {
  fid_ep* ep = endpoint.get();
  note_start(operation,
             endpoint.domain().type() == FI_EP_RDM
                 ? fi_trecv(ep, into.data, into.size, into.desc, FI_ADDR_UNSPEC, tag, 0, &operation)
                 : fi_recv(ep, into.data, into.size, into.desc, FI_ADDR_UNSPEC, &operation));
}

void send_letter(Endpoint& endpoint, Operation& operation, Slice from, fi_addr_t to, uint64_t tag) {
  fid_ep* ep = endpoint.get();
  note_start(operation, endpoint.domain().type() == FI_EP_RDM
                            ? fi_tsend(ep, from.data, from.size, from.desc, to, tag, &operation)
                            : fi_send(ep, from.data, from.size, from.desc, to, &operation));
}

Route::Route(Site& site, const Address& peer) : site_(site), address_(peer), mailbox_(site.domain()) {
  if (site.is_rdm()) peer_ = site.domain().insert(peer);
}

Route::~Route() {
  if (site_.is_rdm()) fi_av_remove(site_.domain().av(), &peer_, 1, 0);
}

void Route::start_order(Order::Kind kind, double seconds) {
  mailbox_.letters.out = {kind, seconds, next_order_number()};
  if (site_.is_rdm()) {
    mailbox_.letters.out.from = endpoint().name();
    return post_order();
  }
  if (is_connected_) return post_order();
  connection_.reset();
  connection_.emplace(
      start_connect(site_.domain(), address_, {.wait = FI_WAIT_FD, .depth = connection_depth}));
}

void Route::post_order() {
  expect_letter(endpoint(), mailbox_.arrival, mailbox_.in(), mailbox_.letters.out.number);
  send_letter(endpoint(), mailbox_.departure, mailbox_.out(), peer_, 0);
}

int Route::finish_order(Deadline deadline) {
  if (connection_ && !is_connected_) {
    const Event event = next_event(site_.domain(), connection_->eq(), deadline);
    if (event.error != 0) return event.error;
    require(event.type == FI_CONNECTED, "another event came in place of FI_CONNECTED");
    post_order();
  }
  const int error = await_asleep(endpoint(), mailbox_.departure, "an order to leave", deadline);
  if (error != 0 && site_.is_rdm()) check(fi_cancel(&endpoint().get()->fid, &mailbox_.arrival), "fi_cancel");
  const int report_error = await_asleep(endpoint(), mailbox_.arrival, "a report", deadline);
  is_connected_ = error == 0 && report_error == 0;
  require(!is_connected_ || mailbox_.letters.in.number == mailbox_.letters.out.number,
          "a report is out of turn");
  return error != 0 ? error : report_error;
}

const Report& Route::insist(Order::Kind kind, double seconds) {
  for (const Deadline deadline;; linger(0.5)) {
    start_order(kind, seconds);
    const int error = finish_order();
    if (error == 0) return mailbox_.letters.in;
    if (deadline.expired()) fail("reaching a peer", error);
  }
}

const Report& Route::order(Order::Kind kind, double seconds) {
  start_order(kind, seconds);
  check(-finish_order(), "an order");
  return mailbox_.letters.in;
}

const Report& Route::second_report() {
  expect_letter(endpoint(), mailbox_.arrival, mailbox_.in(), mailbox_.letters.out.number);
  check(-await_asleep(endpoint(), mailbox_.arrival, "a second report"), "a second report");
  return mailbox_.letters.in;
}

void Route::send(Operation& operation, Slice data) {
  note_start(operation, fi_send(endpoint().get(), data.data, data.size, data.desc, peer_, &operation));
}

void Route::linger(double seconds) {
  progress_until(endpoint(), Deadline(seconds), [] { return false; });
}

void add_variants(Scenarios& scenarios, const std::string& name, const OnSite& body, bool device_survives) {
  for (const fi_ep_type type : {FI_EP_RDM, FI_EP_MSG}) {
    for (const bool in_child : {false, true}) {
      scenarios.push_back(
          {name + "/" + type_name(type) + (in_child ? "/child" : "/parent"), [=](const Channel& runner) {
             Site site(options_for(type));
             in_child ? in_child_after_use(site, device_survives, [&] { body(site, runner); })
                      : body(site, runner);
           }});
    }
  }
}

}  // namespace faults
