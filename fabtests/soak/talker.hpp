// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <optional>
#include <random>

#include "fabtests/common/endpoint.hpp"
#include "fabtests/soak/ledger.hpp"

namespace fabtests::soak {

using Random = std::mt19937_64;

// The client's end of a stream: bursts of messages, and the checking of their echoes.
class Talker {
 public:
  // What a Talker's standing buffer holds in each direction.
  static constexpr size_t room = size_t{192} << 10;

  Talker(Ledger& ledger, Label first, Endpoint& endpoint, const Buffer& standing);

  void start_burst();
  void finish_burst();

 private:
  static constexpr size_t longest_burst = 12;

  struct Message {
    Label label;
    Slice out;
    Slice in;
    Operation send;
    Operation echo;
  };

  bool is_rdm() const { return endpoint_.domain().type() == FI_EP_RDM; }
  size_t draw_size(size_t most);
  Slice choose_memory();
  void post(Message& message);

  Ledger& ledger_;
  Label next_;
  Endpoint& endpoint_;
  const Buffer& standing_;
  Random random_;
  // Memory that lasts for one burst, so that addresses come back with other pages behind them.
  std::optional<Mapping> fresh_;
  std::optional<Region> fresh_region_;
  std::array<Message, longest_burst> burst_;
  size_t burst_size_ = 0;
};

}  // namespace fabtests::soak
