// SPDX-License-Identifier: BSD-2-Clause
// A peer that is alive causes no error and no growth, however slow it is and however often its clients
// restart.
#include <csignal>
#include <deque>

#include "test/faults/peer.hpp"
#include "test/faults/scenarios.hpp"

namespace faults {
namespace {

using Kind = Order::Kind;

constexpr size_t kib = 1024;

// Sends that must all succeed, to a peer that was ordered to stall.
class Stream {
 public:
  explicit Stream(Route& route) : route_(route) {}

  size_t length() const { return sends_.size(); }

  // False if it is refused for now.
  bool offer(size_t size) {
    const Slice data = route_.site().message(length(), size);
    route_.send(sends_.emplace_back(), data);
    if (sends_.back().error != FI_EAGAIN) return true;
    sends_.pop_back();
    return false;
  }

  const Report& finish(Deadline deadline) {
    for (Operation& send : sends_)
      check(-await_asleep(route_.endpoint(), send, "a send", deadline), "a send");
    Operation last;
    route_.send(last, route_.site().message(0, 0));
    check(-await_asleep(route_.endpoint(), last, "the last send"), "the last send");
    const Report& report = route_.second_report();
    require(report.stream_length == length(), "messages were lost");
    return report;
  }

 private:
  Route& route_;
  std::deque<Operation> sends_;
};

// Wants FI_FORKVERBS_UNEXPECTED_LIMIT at 256 KiB or less.
void posts_nothing(Site& site, const Channel& /*runner*/) {
  constexpr size_t size = 4000;
  constexpr size_t far_too_many = 8000;
  constexpr Footprint allowance{
      .heap = 3072 * kib, .resident = 4096 * kib, .pinned = 1024 * kib, .mappings = 16};
  const double seconds = std::max(2 * peer_timeout(), static_cast<double>(sized(0, 150)));
  const LocalPeer peer(site.domain().type());
  Route route(site, peer.address());
  const Footprint before = route.order(Kind::stall, seconds).footprint;

  Stream stream(route);
  while (stream.offer(size)) {
    require(stream.length() < far_too_many, "there is no back-pressure");
    if (stream.length() % 64 == 0 && stream.length() <= 256) route.linger(0.2);
  }
  const Footprint after = stream.finish(Deadline(seconds + 4 * patience())).footprint;
  after.require_within(before, allowance, "the receiver");
  remark("back-pressure after %zu messages; in %.0f s the receiver's heap grew by %zu KiB", stream.length(),
         seconds, (after.heap - std::min(after.heap, before.heap)) / kib);
}

void stop_for_a_while(const LocalPeer& peer, Route& route, const std::function<void()>& start) {
  peer.signal(SIGSTOP);
  start();
  route.linger(2 * peer_timeout());
  peer.signal(SIGCONT);
}

void busy_while_connecting(Site& site, const Channel& /*runner*/) {
  const LocalPeer peer(site.domain().type());
  Route route(site, peer.address());
  stop_for_a_while(peer, route, [&] { route.start_order(Kind::idle); });
  check(-route.finish_order(), "an order");
}

void busy_while_connected(Site& site, const Channel& /*runner*/) {
  const LocalPeer peer(site.domain().type());
  Route route(site, peer.address());
  route.order(Kind::stall);
  Stream stream(route);
  stop_for_a_while(peer, route, [&] {
    require(stream.offer(large_size), "a send was refused");
    while (stream.length() < 100 && stream.offer(100)) continue;
  });
  stream.finish({});
}

// The runner's first command makes the link drop packets, and its second mends it.
void lossy(Site& site, const Channel& runner) {
  Route route(site, remote_peer());
  route.insist(Kind::stall);
  meet(runner);
  Stream stream(route);
  for (Deadline deadline(4 * patience()); stream.length() < sized(34, 170);) {
    if (!stream.offer(size_t{2} << stream.length() % 17)) deadline.pause("room for a send");
  }
  stream.finish(Deadline(4 * patience()));
  meet(runner);
}

// Half of the clients close, and the others just end.
void restarts(fi_ep_type type) {
  constexpr size_t warm_up = 4;
  constexpr Footprint allowance{.heap = 16 * kib, .resident = 256 * kib, .pinned = 0, .mappings = 0};
  const size_t count = sized(20, 1000);
  const LocalPeer server(type);
  Footprint first;
  Footprint last;
  for (size_t i = 0; i <= warm_up + count; ++i) {
    Child client([&](const Channel& parent) {
      Site site(options_for(type));
      Route route(site, server.address());
      parent.send(route.order(i == warm_up || i == warm_up + count ? Kind::weigh : Kind::idle).footprint);
      if (i % 2 == 0) raise(SIGKILL);
    });
    (i == warm_up ? first : last) = client.channel().receive<Footprint>();
    if (i % 2 == 1) client.join();
  }
  remark("before %zu restarts: %s", count, first.describe().c_str());
  remark("after them: %s", last.describe().c_str());
  last.require_within(first, allowance, "the server");
}

// Every send is posted before any endpoint makes progress, so every pair of requests crosses.
void all_to_all(const Channel& /*runner*/) {
  const size_t count = sized(8, 64);
  const Domain domain(options_for(FI_EP_RDM));
  const Buffer memory(domain, 2 * count * count * sizeof(size_t));
  auto* words = reinterpret_cast<size_t*>(memory.data());
  const auto word = [&](size_t i) { return memory.slice(i * sizeof(size_t), sizeof(size_t)); };
  std::vector<Operation> operations(2 * count * count);
  std::deque<Endpoint> endpoints;
  std::vector<fi_addr_t> addresses;
  for (size_t i = 0; i < count; ++i)
    addresses.push_back(domain.insert(endpoints.emplace_back(domain).name()));

  const size_t pairs = count * count;
  for (size_t i = 0; i < pairs; ++i) {
    words[i] = i;
    endpoints[i % count].post_receive(operations[pairs + i], word(pairs + i));
    endpoints[i / count].post_send(operations[i], word(i), addresses[i % count]);
  }
  Deadline deadline(patience() * static_cast<double>(count));
  for (const Operation& operation : operations) {
    while (!operation.done) {
      for (Endpoint& endpoint : endpoints) endpoint.progress();
      deadline.pause("every message");
    }
    check(-operation.error, "a transfer");
  }
  std::vector<bool> has_come(pairs);
  for (size_t i = 0; i < pairs; ++i) {
    const size_t message = words[pairs + i];
    require(message % count == i % count && !has_come.at(message), "a message went astray");
    has_come[message] = true;
  }
  remark("%zu endpoints exchanged %zu messages", count, pairs);
}

}  // namespace

void add_live_peers(Scenarios& scenarios) {
  add_variants(scenarios, "slow/posts-nothing", posts_nothing);
  add_variants(scenarios, "slow/busy-while-connecting", busy_while_connecting);
  add_variants(scenarios, "slow/busy-while-connected", busy_while_connected);
  add_variants(scenarios, "lossy", lossy);
  for (const fi_ep_type type : {FI_EP_RDM, FI_EP_MSG}) {
    scenarios.push_back(
        {std::string("restarts/") + type_name(type), [=](const Channel&) { restarts(type); }});
  }
  scenarios.push_back({"all-to-all", all_to_all});
}

}  // namespace faults
