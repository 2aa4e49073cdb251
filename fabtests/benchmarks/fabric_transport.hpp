// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <optional>
#include <vector>

#include "fabtests/benchmarks/shapes.hpp"
#include "fabtests/benchmarks/transport.hpp"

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
  const Shape* shape = &one_cq;

  bool operator==(const Setup&) const = default;
};

// Of a layered name, such as "verbs;ofi_rxm", MSG endpoints take the core provider.
Info find_provider(Options options, const Setup& setup);

// Messages are tagged if the setup has FI_TAGGED.
class FabricTransport final : public Transport {
 public:
  FabricTransport(Meter& meter, const Options& options, const Setup& setup);

  const Domain& domain() const { return domain_; }
  const ShapedEndpoint& endpoint(Side side) const { return pair_[side]; }
  // For the operations that follow.
  void set_match(const Match& match) { match_ = match; }

  bool receive(Side side, Slice into) override;
  bool send(Side side, Slice from) override;
  bool inject(Slice from) override;
  bool prefers_inject(size_t size) const override;
  // Of two CQs, the client reads the one for transmits and the server the one for receives.
  size_t poll(Side side) override;

  // The server's buffer for many messages.
  bool multi_receive(Slice into);

  // These go from the client to the server. `remote` is a part of the server's memory.
  bool write(Slice from, Slice remote);
  bool write_with_data(Slice from, Slice remote);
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

  const Shape& shape_;
  bool tagged_;
  Match match_;
  // Used in turn. There are more than any scenario has in flight.
  std::vector<Operation> contexts_;
  size_t next_context_ = 0;
  Domain domain_;
  std::array<std::optional<Region>, 2> regions_;
  std::array<ShapedEndpoint, 2> pair_;
};

}  // namespace fabtests::bench
