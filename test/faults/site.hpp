// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <optional>

#include "fabtests/soak/footprint.hpp"
#include "test/faults/runner.hpp"

namespace faults {

// Long enough to wait for its receive on either endpoint type.
inline constexpr size_t large_size = size_t{128} << 10;

// What a peer is asked to do, until its next order.
struct Order {
  enum class Kind {
    idle,    // progress, and post nothing
    weigh,   // report the footprint
    absorb,  // receive whatever comes
    offer,   // on RDM, send a large message
    freeze,  // make no progress for `seconds`
    stall,   // post nothing for `seconds`, then check a stream that an empty message ends, and report again
  };
  Kind kind = Kind::idle;
  double seconds = 0;
  uint64_t number = 0;
  Address from{};
};

struct Report {
  uint64_t number = 0;
  RemoteSlice window;
  Footprint footprint;
  size_t stream_length = 0;
};

// One process's domain and memory, and on RDM its endpoint.
class Site {
 public:
  explicit Site(const Options& options);

  const Domain& domain() const { return domain_; }
  bool is_rdm() const { return domain_.type() == FI_EP_RDM; }
  Endpoint& rdm_endpoint() { return endpoint_.value(); }

  // Every site has the same bytes here. Neighbouring numbers give different ones.
  Slice message(size_t number, size_t size) const { return memory_.slice(number % variants, size); }
  Slice scratch(size_t size = large_size) const { return memory_.slice(large_size + variants, size); }
  RemoteSlice window() const { return memory_.remote(large_size + variants); }

 private:
  static constexpr size_t variants = 4096;

  Domain domain_;
  Buffer memory_;
  std::optional<Endpoint> endpoint_;
};

// Carries orders and reports. On RDM they are tagged, so that they pass the traffic under test.
template <class In, class Out>
struct Mailbox {
  explicit Mailbox(const Domain& domain) : region(domain, &letters, sizeof letters) {}

  Slice in() { return {&letters.in, sizeof(In), region.slice().desc}; }
  Slice out() { return {&letters.out, sizeof(Out), region.slice().desc}; }

  struct {
    In in;
    Out out;
  } letters{};
  Region region;
  Operation arrival;
  Operation departure;
};

// If libfabric refuses either, the operation is done, with that error.
void expect_letter(Endpoint& endpoint, Operation& operation, Slice into, uint64_t tag);
void send_letter(Endpoint& endpoint, Operation& operation, Slice from, fi_addr_t to, uint64_t tag);

// Marks an operation as begun by a call with this result.
void note_start(Operation& operation, ssize_t result);

// A site's way to one peer: a connection of its own on MSG, and an address on RDM.
class Route {
 public:
  Route(Site& site, const Address& peer);
  Route(const Route&) = delete;
  Route& operator=(const Route&) = delete;
  ~Route();

  Site& site() const { return site_; }
  Endpoint& endpoint() { return connection_ ? *connection_ : site_.rdm_endpoint(); }
  fi_addr_t peer() const { return peer_; }

  // Begins to give an order, on a new connection if the last has failed.
  void start_order(Order::Kind kind, double seconds = 0);
  // Returns the error that stopped it, or zero once the report has come.
  int finish_order(Deadline deadline = {});
  // Repeats the order until it gets through, for a peer that may not be there yet.
  const Report& insist(Order::Kind kind, double seconds = 0);
  // Throws unless the first try gets through.
  const Report& order(Order::Kind kind, double seconds = 0);
  const Report& second_report();

  void send(Operation& operation, Slice data);
  void linger(double seconds);
  // The next order connects again.
  void hang_up() { is_connected_ = false; }

 private:
  void post_order();

  Site& site_;
  Address address_;
  fi_addr_t peer_ = FI_ADDR_UNSPEC;
  Mailbox<Report, Order> mailbox_;
  std::optional<Endpoint> connection_;
  bool is_connected_ = false;
};

// Runs a scenario on a site that this process opened, or in a child that has inherited one after use.
using OnSite = std::function<void(Site&, const Channel& runner)>;
void add_variants(Scenarios& scenarios, const std::string& name, const OnSite& body,
                  bool device_survives = true);

}  // namespace faults
