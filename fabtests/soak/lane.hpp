// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "fabtests/common/process.hpp"
#include "fabtests/soak/talker.hpp"

namespace fabtests::soak {

// One thread's work: a stream that lasts the whole run, and forks in the middle of its bursts.
class Lane {
 public:
  Lane(Ledger& ledger, size_t index, const Domain& domain);

  void run(Deadline end, double forks_per_second);

 private:
  // What a child talks through.
  enum class Way { inherited_endpoint, new_endpoint, new_domain };

  void fork_during_burst();
  void talk_as_child(Label first, Way way, const Channel& parent);
  void kill_at_random(Child& child);

  Ledger& ledger_;
  uint8_t seat_;
  const Domain& domain_;
  Random random_;
  Buffer buffer_;
  Endpoint endpoint_;
  Talker talker_;
};

}  // namespace fabtests::soak
