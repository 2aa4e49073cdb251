// SPDX-License-Identifier: BSD-2-Clause
// Whatever involves a peer that is lost ends in an error, others carry on, and it can be reached on its
// return.
#include <rdma/fi_rma.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <utility>

#include "test/faults/peer.hpp"
#include "test/faults/scenarios.hpp"

namespace faults {
namespace {

using Kind = Order::Kind;

// How the peer is lost.
class Fault {
 public:
  virtual ~Fault() = default;

  // From now on the peer answers nothing.
  virtual void silence() { strike(); }
  virtual void drop_packets() {}
  void strike() {
    if (struck_at_ != 0) return;
    lose_peer();
    struck_at_ = monotonic_seconds();
  }
  double seconds_since() const { return monotonic_seconds() - struck_at_; }

 private:
  virtual void lose_peer() = 0;

  double struck_at_ = 0;
};

class Kill : public Fault {
 public:
  explicit Kill(LocalPeer& peer) : peer_(peer) {}
  void silence() override { peer_.signal(SIGSTOP); }

 private:
  void lose_peer() override { peer_.kill(); }

  LocalPeer& peer_;
};

// The runner's command does it, for all scenarios at once.
class Command : public Fault {
 public:
  explicit Command(const Channel& runner) : runner_(runner) {}

 private:
  void lose_peer() override { meet(runner_); }

  const Channel& runner_;
};

// Each returns the error that ended it.
using Phase = int (*)(Route&, Fault&);

int connecting(Route& route, Fault& fault) {
  fault.silence();
  try {
    route.start_order(Kind::idle);
  } catch (const Failure& failure) {
    if (failure.code() != FI_ENETUNREACH) throw;
    return failure.code();
  }
  route.linger(0.5);
  fault.strike();
  return route.finish_order();
}

// Keeps a window of operations going, through the fault, until one fails. Then all must end.
int stream(Route& route, Fault& fault, const std::function<void(Operation&, size_t)>& post) {
  std::array<Operation, 8> window;
  const size_t before_fault = 2 * window.size();
  int error = 0;
  const Deadline deadline(10 * patience());
  for (size_t i = 0; error == 0; ++i) {
    Operation& operation = window[i % window.size()];
    if (i >= window.size()) error = await_asleep(route.endpoint(), operation, "an operation to end");
    if (error == 0) post(operation, i);
    if (error != 0 && i <= before_fault) fail("an operation before the fault", error);
    if (i == before_fault) fault.strike();
    require(!deadline.expired(), "operations still succeed");
  }
  for (Operation& operation : window) await_asleep(route.endpoint(), operation, "every operation to end");
  return error;
}

int eager_stream(Route& route, Fault& fault) {
  route.insist(Kind::absorb);
  return stream(route, fault, [&](Operation& send, size_t i) {
    constexpr std::array<size_t, 3> sizes{64, 4000, 20000};
    route.send(send, route.site().message(i, sizes[i % sizes.size()]));
  });
}

int rma(Route& route, Fault& fault) {
  const RemoteSlice window = route.insist(Kind::idle).window;
  const Slice local = route.site().scratch(large_size / 8);
  return stream(route, fault, [&](Operation& operation, size_t i) {
    fid_ep* ep = route.endpoint().get();
    const auto [address, key] = window;
    note_start(operation,
               i % 2 == 0
                   ? fi_write(ep, local.data, local.size, local.desc, route.peer(), address, key, &operation)
                   : fi_read(ep, local.data, local.size, local.desc, route.peer(), address, key, &operation));
  });
}

// On RDM, nothing is on the wire when the fault comes.
int large_send(Route& route, Fault& fault) {
  route.insist(Kind::idle);
  Operation send;
  route.send(send, route.site().message(0, large_size));
  route.linger(0.5);
  require(!send.done, "a large send ended before it was received");
  fault.strike();
  return await_asleep(route.endpoint(), send, "the send to fail");
}

// On RDM, the message has been announced. On MSG, the connection is silent.
int large_receive(Route& route, Fault& fault) {
  route.insist(Kind::offer);
  fault.strike();
  Operation receive;
  route.endpoint().post_receive(receive, route.site().scratch());
  return await_asleep(route.endpoint(), receive, "the receive to fail");
}

// On RDM, the sender has no credit, nothing queued and nothing on the wire when the fault comes.
int injects(Route& route, Fault& fault) {
  constexpr double frozen_seconds = 20;
  route.insist(Kind::freeze, frozen_seconds);
  const auto inject = [&] { return fi_inject(route.endpoint().get(), "inject", 6, route.peer()); };
  for (int i = 0; i < 200 && inject() == 0;) ++i;
  route.linger(0.5);
  fault.strike();
  for (const Deadline deadline; !deadline.expired(); route.linger(0.1)) {
    if (const ssize_t result = inject(); result != 0 && result != -FI_EAGAIN)
      return static_cast<int>(-result);
  }
  return FI_EAGAIN;
}

// One send waits for its acknowledgement when the next finds no route.
int behind_a_lost_send(Route& route, Fault& fault) {
  route.insist(Kind::absorb);
  Operation lost;
  Operation next;
  fault.drop_packets();
  route.send(lost, route.site().message(0, 64));
  fault.strike();
  route.send(next, route.site().message(1, 64));
  require(await_asleep(route.endpoint(), lost, "the lost send to fail") != 0, "the lost send succeeded");
  return await_asleep(route.endpoint(), next, "the next send to fail");
}

void expect_error(Phase phase, Route& route, Fault& fault) {
  const int error = phase(route, fault);
  require(error != 0, "it succeeded");
  require(error != FI_EAGAIN, "it asks to be tried again");
  remark("\"%s\" after %.1f s", fi_strerror(error), fault.seconds_since());
  route.hang_up();
}

void expect_error_beside_another_peer(Phase phase, Route& route, Fault& fault) {
  const LocalPeer other(route.site().domain().type());
  Route to_other(route.site(), other.address());
  to_other.order(Kind::weigh);
  expect_error(phase, route, fault);
  to_other.order(Kind::weigh);
}

void killed(Phase phase, Site& site, const Channel& /*runner*/) {
  LocalPeer peer(site.domain().type());
  Route route(site, peer.address());
  Kill fault(peer);
  expect_error_beside_another_peer(phase, route, fault);
  peer.restart();
  route.order(Kind::idle);
}

// The runner's first command cuts the other host off, and its second brings it back.
void cut(Phase phase, Site& site, const Channel& runner) {
  Route route(site, remote_peer());
  Command fault(runner);
  expect_error_beside_another_peer(phase, route, fault);
  meet(runner);
  route.insist(Kind::idle);
}

// The runner's first command drops our packets, and its second takes our interface down, so that no peer
// carries on. There is no way back: Soft-RoCE fails the kernel's management queue pair for good at the
// first packet that has no route.
void downed(Phase phase, Site& site, const Channel& runner) {
  class Outage : public Fault {
   public:
    explicit Outage(const Channel& channel) : runner_(channel) {}
    void drop_packets() override {
      if (!std::exchange(is_dropping_, true)) meet(runner_);
    }

   private:
    void lose_peer() override {
      drop_packets();
      meet(runner_);
    }

    const Channel& runner_;
    bool is_dropping_ = false;
  };
  Route route(site, remote_peer());
  Outage fault(runner);
  expect_error(phase, route, fault);
}

// The runner's command removes the device. The peer is stopped, or its own failure could be what we hear of.
void removed(Phase phase, Site& site, const Channel& runner) {
  class Removal : public Fault {
   public:
    Removal(LocalPeer& peer, const Channel& channel) : peer_(peer), runner_(channel) {}
    void silence() override { peer_.signal(SIGSTOP); }

   private:
    void lose_peer() override {
      silence();
      meet(runner_);
    }

    LocalPeer& peer_;
    const Channel& runner_;
  };
  LocalPeer peer(site.domain().type());
  Route route(site, peer.address());
  Removal fault(peer, runner);
  expect_error(phase, route, fault);
}

}  // namespace

void add_lost_peers(Scenarios& scenarios) {
  for (const auto& way :
       {std::pair{"killed/", &killed}, {"cut/", &cut}, {"downed/", &downed}, {"removed/", &removed}}) {
    for (const auto& phase : {std::pair{"connecting", &connecting},
                              {"eager-stream", &eager_stream},
                              {"injects", &injects},
                              {"rma", &rma},
                              {"large-send", &large_send},
                              {"large-receive", &large_receive}}) {
      add_variants(
          scenarios, std::string(way.first) + phase.first,
          [=](Site& site, const Channel& runner) { way.second(phase.second, site, runner); },
          way.second != &downed);
    }
  }
  add_variants(
      scenarios, "downed/behind-a-lost-send",
      [](Site& site, const Channel& runner) { downed(behind_a_lost_send, site, runner); }, false);
  // Soft-RoCE goes on serving reads while its removal waits for us, so this one can rightly succeed.
  std::erase_if(scenarios,
                [](const Scenario& each) { return each.name.starts_with("removed/large-receive/rdm"); });
}

}  // namespace faults
