// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <ctime>
#include <optional>

#include "fabtests/benchmarks/transport.hpp"
#include "test/mlx5/lockstep.hpp"

namespace fabtests::bench {

// Drives a transport, and keeps track of the completions that each side is owed.
class Traffic {
 public:
  static constexpr int spin = -1;
  static constexpr int yield = 0;

  explicit Traffic(Transport& transport) : transport_(transport) {}

  Transport& transport() const { return transport_; }
  // How the device is given time before each poll: spin, yield, or a nap in microseconds.
  void set_settling(int settling) { settling_ = settling; }
  // On the ConnectX model, this takes the place of settling: the NIC works after each call, and only then.
  void set_lockstep(bool lockstep);
  // Totals, which grow only in lockstep.
  uint64_t doorbells() const { return doorbells_; }
  uint64_t signalled() const { return signalled_; }
  // Polls that returned nothing. Some of those do work, as the first of a rendezvous does.
  uint64_t empty_polls() const { return empty_polls_; }
  // Those that the device had nothing for either. Counted only in lockstep or under a VerbsSpy.
  uint64_t idle_polls() const { return idle_polls_; }

  Slice slot(Side side, size_t index, size_t size) const {
    return transport_.memory(side).part(index * size, size);
  }

  // Repeats `call` until the transport takes it.
  template <class Call>
  void post(Side side, size_t completions, Call call) {
    for (Patience patience; !call(); patience.spend()) {
      poll(side);
      poll(other(side));
    }
    owed_[side] += completions;
    step_nic(side);
  }
  // For a completion that another side's operation causes.
  void expect(Side side) { ++owed_[side]; }
  void receive(Side side, Slice into);
  void send(Side side, Slice from);
  void inject(Slice from);

  // Polls until the side is owed nothing.
  void await(Side side);
  // One poll for which no completion is due, so that a side can do its part of the work.
  void visit(Side side);
  // The same, unless the NIC is known to have nothing for the side.
  void visit_if_needed(Side side);
  // Awaits the client's sends. If all were injected it polls once, since a provider may need that to take
  // its buffers back.
  void finish_sends();

  // Posts `count` receives and `count` sends, and reads every completion.
  void transfer(size_t count, size_t size);
  // The same, with new data that is then checked.
  void exchange(size_t count, size_t size);
  // Gives the slots new contents, which verify() then expects. Large ones are only sampled.
  void stamp(Side side, size_t count, size_t size);
  void verify(Side side, size_t count, size_t size, size_t first_slot = 0) const;

 private:
  // Bounds a wait with time(), which a StoppedClock leaves running.
  class Patience {
   public:
    unsigned spend();

   private:
    unsigned turns_ = 0;
    time_t end_ = 0;
  };

  size_t collect(Side side);
  void poll(Side side);
  void step_nic(Side caller);
  bool has_work(Side side) const;

  Transport& transport_;
  int settling_ = yield;
  std::array<size_t, 2> owed_{};
  bool has_injected_ = false;
  uint64_t empty_polls_ = 0;
  uint64_t idle_polls_ = 0;
  uint64_t seed_ = 0;

  std::optional<connectx::Lockstep> nic_;
  connectx::Activity latest_;
  // The NIC's CQs that each side has been seen to read.
  std::array<uint64_t, 2> cqs_of_{};
  uint64_t doorbells_ = 0;
  uint64_t signalled_ = 0;
};

}  // namespace fabtests::bench
