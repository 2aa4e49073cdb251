// SPDX-License-Identifier: BSD-2-Clause
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <fstream>

#include "fabtests/benchmarks/session.hpp"
#include "fabtests/benchmarks/stopped_clock.hpp"
#include "fabtests/common/process.hpp"

namespace fabtests::bench {
namespace {

constexpr Setup setup{.caps = FI_MSG};
constexpr size_t few_peers = 8;
constexpr useconds_t nap = 5000;
constexpr double an_hour = 3600;

// Peers [first, first + count) each send the hub a message. Those that are new first give their names.
struct Order {
  size_t first;
  size_t count;
};

void act_as_peers(const Options& options, const Channel& channel) {
  const Domain domain(find_provider(options, setup));
  const Buffer message(domain, small_size);
  fill_pattern(message.slice(), 0);
  const fi_addr_t hub = domain.insert(channel.receive<Address>());
  std::deque<Endpoint> peers;
  for (;;) {
    const auto order = channel.receive<Order>(Deadline(an_hour));
    while (peers.size() < order.first + order.count) {
      channel.send(peers.emplace_back(domain, EndpointOptions{.depth = window}).name());
    }
    for (size_t i = order.first; i < order.first + order.count; ++i) {
      peers[i].set_peer(hub);
      peers[i].send(message.slice());
    }
    channel.notify();
  }
}

// Soft-RoCE's queues are the kernel's memory, which is neither of these.
double own_kibibytes() {
  const char* path = "/proc/self/smaps_rollup";
  return kibibytes_in(path, "Anonymous:") + kibibytes_in(path, "Pss_Shmem:");
}

// One endpoint, whose peers live in another process so that their memory is not counted.
class Hub {
 public:
  explicit Hub(Session& session)
      : meter_(session.meter()),
        peers_([&](const Channel& channel) { act_as_peers(session.options(), channel); }),
        domain_(find_provider(session.options(), setup)) {
    peers_.channel().send(endpoint_.name());
  }

  void grow_to(size_t count) {
    while (addresses_.size() < count) add_peer(0);
  }

  // All that the hub does from a peer's request to connect until its first message has come.
  double cost_of_new_peer() {
    meter_.start();
    add_peer(nap);
    return meter_.stop("connect");
  }

  double cost_of_empty_poll() {
    constexpr size_t polls = 32;
    // A provider looks for connection events more often just after one, so that time must pass first.
    for (size_t i = 0; i < polls; ++i) {
      usleep(nap);
      poll();
    }
    const StoppedClock clock;
    poll();
    meter_.start();
    for (size_t i = 0; i < polls; ++i) require(!poll(), "an idle endpoint gave a completion");
    return meter_.stop("empty-poll") / polls;
  }

  // A message received and answered, for peers from all over the address vector.
  double cost_of_serving() {
    constexpr size_t samples = 16;
    const StoppedClock clock;
    poll();
    meter_.start();
    for (size_t i = 0; i < samples; ++i) serve(i * addresses_.size() / samples);
    return meter_.stop("serve") / samples;
  }

 private:
  bool poll() {
    fi_cq_data_entry entry;
    const ssize_t count = meter_.count([&] { return fi_cq_read(endpoint_.cq(), &entry, 1); });
    return count != -FI_EAGAIN && check(count, "fi_cq_read") == 1;
  }

  void await(useconds_t between_polls) {
    const time_t end = time(nullptr) + static_cast<time_t>(patience());
    do {
      require(time(nullptr) <= end, "a peer's message did not come");
      usleep(between_polls);
    } while (!poll());
  }

  void post_receive() {
    const Slice into = buffer_.slice();
    fill_pattern(into, 1);
    fid_ep* ep = endpoint_.get();
    check(
        meter_.count([&] { return fi_recv(ep, into.data, into.size, into.desc, FI_ADDR_UNSPEC, &context_); }),
        "fi_recv");
  }

  void add_peer(useconds_t between_polls) {
    post_receive();
    peers_.channel().send(Order{addresses_.size(), 1});
    addresses_.push_back(domain_.insert(peers_.channel().receive<Address>()));
    await(between_polls);
    check_pattern(buffer_.slice(), 0, "a peer's message");
    peers_.channel().await();
  }

  void serve(size_t peer) {
    post_receive();
    peers_.channel().send(Order{peer, 1});
    peers_.channel().await();
    await(nap);
    const Slice from = buffer_.slice();
    check_pattern(from, 0, "a peer's message");
    fid_ep* ep = endpoint_.get();
    check(meter_.count(
              [&] { return fi_send(ep, from.data, from.size, from.desc, addresses_[peer], &context_); }),
          "fi_send");
    await(nap);
  }

  Meter& meter_;
  Child peers_;
  Domain domain_;
  Buffer buffer_{domain_, small_size};
  Endpoint endpoint_{domain_};
  Operation context_;
  std::vector<fi_addr_t> addresses_;
};

void allow_many_descriptors() {
  rlimit limit{};
  check_errno(getrlimit(RLIMIT_NOFILE, &limit), "getrlimit");
  limit.rlim_cur = limit.rlim_max;
  check_errno(setrlimit(RLIMIT_NOFILE, &limit), "setrlimit");
}

}  // namespace

double kibibytes_in(const char* path, const std::string& field) {
  std::ifstream lines(path);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(field)) return std::stod(line.substr(field.size()));
  }
  fail(std::string(path) + " has no " + field);
}

void measure_idle_peers(Session& session, size_t peers) {
  require(peers > few_peers, "this needs more than 8 peers");
  allow_many_descriptors();
  Hub hub(session);
  hub.grow_to(1);
  session.report("empty-poll.base", hub.cost_of_empty_poll());
  hub.grow_to(few_peers);
  session.report("pinned", kibibytes_in("/proc/self/status", "VmPin:"));
  const double with_few = own_kibibytes();
  hub.grow_to(peers);
  session.report("idle-peer", (own_kibibytes() - with_few) / static_cast<double>(peers - few_peers));
  session.report("empty-poll", hub.cost_of_empty_poll());
}

void measure_scale(Session& session, size_t peers) {
  require(peers >= 10 * few_peers, "this needs at least 80 peers");
  allow_many_descriptors();
  Hub hub(session);
  hub.grow_to(1);
  const double with_one = own_kibibytes();
  for (const size_t count : {peers / 10, peers}) {
    const std::string suffix = count == peers ? "" : ".base";
    hub.grow_to(count - 3);
    // The median, since any one peer may be the one that makes a table grow.
    std::array costs{hub.cost_of_new_peer(), hub.cost_of_new_peer(), hub.cost_of_new_peer()};
    std::ranges::sort(costs);
    session.report("scale-connect" + suffix, costs[1]);
    session.report("scale-memory" + suffix, (own_kibibytes() - with_one) / static_cast<double>(count - 1));
    session.report("scale-message" + suffix, hub.cost_of_serving());
  }
}

}  // namespace fabtests::bench
