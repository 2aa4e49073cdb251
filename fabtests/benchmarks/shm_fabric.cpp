// SPDX-License-Identifier: BSD-2-Clause
// Measures the provider that FI_PROVIDER names between processes of this host.
// Usage: shm_fabric <PATTERNS
//        shm_fabric ranks=COUNT [rma]
#include <rdma/fi_tagged.h>

#include <deque>
#include <fstream>

#include "fabtests/benchmarks/shm_timing.hpp"
#include "fabtests/common/endpoint.hpp"

namespace fabtests::bench {
namespace {

class FabricLink {
 public:
  explicit FabricLink(uint64_t caps, bool yields)
      : domain_{Options{.caps = caps, .threading = FI_THREAD_DOMAIN}}, yields_{yields} {}
  explicit FabricLink(const Channel& peer) : FabricLink{FI_TAGGED, false} {
    peer.send(name());
    insert(peer.receive<Address>());
  }

  Address name() const { return endpoint_.name(); }
  void insert(const Address& address) { peers_.push_back(domain_.insert(address)); }

  // It injects what it can, as MPI does.
  void send(const void* data, size_t size, size_t peer = 0) {
    if (size <= inject_size_) return post([&] { return fi_tinject(ep_, data, size, peers_[peer], 0); });
    post([&] { return fi_tsend(ep_, data, size, nullptr, peers_[peer], 0, next_context()); });
    ++unfinished_;
  }
  void receive(void* data, size_t size) {
    post([&] { return fi_trecv(ep_, data, size, nullptr, FI_ADDR_UNSPEC, 0, 0, next_context()); });
    ++unfinished_;
  }
  void wait() {
    while (unfinished_ != 0) poll();
  }
  void poll() {
    std::array<fi_cq_tagged_entry, 64> entries;
    const ssize_t count = fi_cq_read(cq_, entries.data(), entries.size());
    if (count != -FI_EAGAIN) {
      unfinished_ -= check(count, "fi_cq_read");
    } else if (yields_) {
      sched_yield();
    }
  }
  void stop_yielding() { yields_ = false; }

 private:
  template <class Call>
  void post(Call call) {
    ssize_t result = 0;
    while ((result = call()) == -FI_EAGAIN) poll();
    check(result, "posting");
  }
  void* next_context() { return &contexts_[posted_++ % contexts_.size()]; }

  Domain domain_;
  Endpoint endpoint_{domain_};
  fid_ep* ep_ = endpoint_.get();
  fid_cq* cq_ = endpoint_.cq();
  size_t inject_size_ = domain_.info().tx_attr->inject_size;
  bool yields_;
  std::vector<fi_addr_t> peers_;
  size_t unfinished_ = 0;
  size_t posted_ = 0;
  std::array<fi_context2, 1024> contexts_{};
};

// This process's share of its anonymous and its shared memory, in KiB.
long memory_in_use() {
  std::ifstream totals{"/proc/self/smaps_rollup"};
  long sum = 0;
  for (std::string name; totals >> name;) {
    if (long kib = 0; (name == "Pss_Anon:" || name == "Pss_Shmem:") && totals >> kib) sum += kib;
  }
  return sum;
}

double empty_poll_nanoseconds(FabricLink& link) {
  constexpr int polls = 100'000;
  link.stop_yielding();
  std::vector<double> seconds(31);
  for (double& each : seconds) {
    const double start = monotonic_seconds();
    for (int i = 0; i < polls; ++i) link.poll();
    each = monotonic_seconds() - start;
  }
  std::ranges::sort(seconds);
  return seconds[seconds.size() / 2] / polls * 1e9;
}

// Every rank sends every other one messages of two sizes, enough to touch all of each ring.
void run_rank(const Channel& launcher, size_t rank, size_t ranks, uint64_t caps) {
  constexpr size_t longest = size_t{64} << 10;
  std::vector<std::byte> out(longest);
  std::vector<std::byte> in(longest);
  // The first look at the providers costs the same whichever is used.
  get_info({.caps = caps});
  const long before = memory_in_use();
  FabricLink link{caps, true};
  launcher.send(link.name());
  for (size_t i = 0; i < ranks; ++i) link.insert(launcher.receive<Address>());
  const auto meet_the_others = [&] {
    launcher.notify();
    while (!launcher.readable(20)) link.poll();
    launcher.await();
  };
  for (const size_t size : {longest, size_t{3000}, longest}) {
    for (size_t i = 1; i < ranks; ++i) link.receive(in.data(), size);
    meet_the_others();
    for (size_t i = 1; i < ranks; ++i) link.send(out.data(), size, (rank + i) % ranks);
    link.wait();
    meet_the_others();
  }
  launcher.send(memory_in_use() - before);
  if (rank == 0) {
    launcher.await();
    launcher.send(empty_poll_nanoseconds(link));
  }
  launcher.await();
}

// Prints the most KiB that a rank costs, and the nanoseconds of an empty poll.
void measure_ranks(const std::string& pattern, uint64_t caps) {
  constexpr int meetings = 6;
  const size_t count = parse_number("COUNT", &pattern[pattern.find('=') + 1], 2, 1000);
  set_patience(600);
  std::deque<Child> ranks;
  for (size_t rank = 0; rank < count; ++rank)
    ranks.emplace_back([=](const Channel& launcher) { run_rank(launcher, rank, count, caps); });
  std::vector<Address> names;
  for (Child& rank : ranks) names.push_back(rank.channel().receive<Address>());
  for (Child& rank : ranks) rank.channel().send_bytes(names.data(), count * sizeof(Address));
  for (int i = 0; i < meetings; ++i) {
    for (Child& rank : ranks) rank.channel().await();
    for (Child& rank : ranks) rank.channel().notify();
  }
  long most = 0;
  for (Child& rank : ranks) most = std::max(most, rank.channel().receive<long>());
  ranks.front().channel().notify();
  std::printf("memory:%s\t%ld\npoll:%s\t%.1f\n", pattern.c_str(), most, pattern.c_str(),
              ranks.front().channel().receive<double>());
  for (Child& rank : ranks) rank.channel().notify();
  for (Child& rank : ranks) rank.join("a rank");
}

}  // namespace
}  // namespace fabtests::bench

int main(int argc, char** argv) try {
  using namespace fabtests::bench;
  if (argc > 1 && std::string_view{argv[1]}.starts_with("ranks=")) {
    measure_ranks(argv[1], FI_TAGGED | (argc > 2 ? FI_RMA : 0));
  } else {
    time_patterns<FabricLink>();
  }
  return 0;
} catch (const std::exception& failure) {
  std::fprintf(stderr, "%s: %s\n", argv[0], failure.what());
  return 1;
}
