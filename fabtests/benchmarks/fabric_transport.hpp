// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <optional>
#include <vector>

#include "fabtests/benchmarks/transport.hpp"
#include "fabtests/common/connection.hpp"

namespace fabtests::bench {

// What a scenario asks of a provider.
struct Setup {
  fi_ep_type type = FI_EP_RDM;
  uint64_t caps = FI_MSG | FI_TAGGED;
  fi_threading threading = FI_THREAD_DOMAIN;
  // Whether the program registers its buffers, or leaves that to the provider.
  bool registers = true;
  // Receives that can be posted at once; 0 keeps the provider's number.
  size_t receive_depth = 0;
  // Bytes of buffers at each end.
  size_t memory = mebibyte;
  int sharing = MAP_PRIVATE;

  bool operator==(const Setup&) const = default;
};

// Of a layered name, such as "verbs;ofi_rxm", MSG endpoints take the core provider.
Info find_provider(Options options, const Setup& setup);

// Messages are tagged if the setup has FI_TAGGED.
class FabricTransport final : public Transport {
 public:
  struct Match {
    uint64_t tag = 0;
    uint64_t ignore = 0;
    bool directed = false;
  };

  FabricTransport(Meter& meter, const Options& options, const Setup& setup);

  const Domain& domain() const { return domain_; }
  Endpoint& endpoint(Side side) { return side == client ? pair_.client() : pair_.server(); }
  // For the operations that follow.
  void set_match(const Match& match) { match_ = match; }

  bool receive(Side side, Slice into) override;
  bool send(Side side, Slice from) override;
  size_t poll(Side side) override;

  // These go from the client to the server. `remote` is a part of the server's memory.
  bool inject(Slice from);
  bool write(Slice from, Slice remote);
  bool read(Slice into, Slice remote);
  bool fetch_add(const uint64_t* operand, uint64_t* before, Slice remote);

 private:
  // What every call takes, looked up before the count begins.
  struct Route {
    fid_ep* ep;
    void* descriptor;
    fi_addr_t peer;
    void* context;
  };

  Route route(Side side);
  RemoteSlice locate(Slice remote) const;
  template <class Call>
  bool post(const char* what, Call call);

  bool tagged_;
  Match match_;
  // Used in turn. There are more than any scenario has in flight.
  std::vector<Operation> contexts_;
  size_t next_context_ = 0;
  Domain domain_;
  std::array<std::optional<Region>, 2> regions_;
  Pair pair_;
};

}  // namespace fabtests::bench
