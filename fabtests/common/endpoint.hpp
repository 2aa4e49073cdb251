// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <rdma/fi_endpoint.h>
#include <rdma/fi_eq.h>

#include <cstdint>
#include <optional>

#include "fabtests/common/deadline.hpp"
#include "fabtests/common/domain.hpp"
#include "fabtests/common/failure.hpp"
#include "fabtests/common/memory.hpp"

namespace fabtests {

// The context of one transfer, and then its completion. It must stay in place until it is done.
struct Operation {
  fi_context2 context{};
  bool done = false;
  // A positive FI_E* value, or 0.
  int error = 0;
  size_t length = 0;
  uint64_t flags = 0;
  uint64_t data = 0;
  uint64_t tag = 0;
};

// An EQ entry, or an error entry when `error` is set.
struct Event {
  uint32_t type = 0;
  int error = 0;
  fid* source = nullptr;
  Info request;
};
std::optional<Event> poll_event(fid_eq* eq);

class Endpoint;

struct EndpointOptions {
  // Receive through an fi_srx_context of the endpoint's own.
  bool shared_receive = false;
  fi_wait_obj wait = FI_WAIT_NONE;
  // Depth of each queue; 0 keeps the provider's.
  size_t depth = 0;
  // If set, it is bound to count sends and receives.
  fid_cntr* counter = nullptr;
  // If set, its CQ, EQ and shared receive context are used in place of new ones. It must be closed last.
  const Endpoint* lender = nullptr;
};

// An enabled endpoint of the domain's type, with one CQ for both directions and, for MSG, an EQ.
// Calling libfabric on get() directly is fine: pass an Operation as the context. One thread at a time.
class Endpoint {
 public:
  // `info` replaces the domain's: a connection request, or an entry with other addresses or attributes.
  explicit Endpoint(const Domain& domain, const EndpointOptions& options = {}, const fi_info* info = nullptr);

  const Domain& domain() const { return *domain_; }
  fid_ep* get() const { return ep_.get(); }
  // Where receives are posted: the shared context if there is one.
  fid_ep* receiver() const { return srx_ != nullptr ? srx_ : ep_.get(); }
  fid_cq* cq() const { return cq_; }
  fid_eq* eq() const { return eq_; }
  Address name() const { return name_of(&ep_->fid); }

  // The default destination. MSG endpoints need none.
  fi_addr_t peer() const { return peer_; }
  void set_peer(fi_addr_t peer) { peer_ = peer; }
  // An endpoint that is progressed whenever this one waits, for two ends in one thread. May be null.
  void set_partner(Endpoint* partner) { partner_ = partner; }

  void post_send(Operation& operation, Slice data) { post_send(operation, data, peer_); }
  void post_send(Operation& operation, Slice data, fi_addr_t to);
  void post_receive(Operation& operation, Slice data);
  void post_read(Operation& operation, Slice into, RemoteSlice from);
  void post_write(Operation& operation, Slice from, RemoteSlice into);

  // Each posts, waits and throws on an error completion.
  void send(Slice data);
  size_t receive(Slice data);
  void read(Slice into, RemoteSlice from);
  void write(Slice from, RemoteSlice into);

  // Repeats a libfabric call, with progress, while it returns -FI_EAGAIN.
  template <class Call>
  void retry(const char* what, Call call) {
    Deadline deadline;
    ssize_t result = 0;
    while ((result = call()) == -FI_EAGAIN) idle(deadline, what);
    check(result, what);
  }

  // Reads the CQ once, marking Operations done. Returns how many entries it read.
  size_t progress();
  // Waits for the completion, and returns its error.
  int await(Operation& operation, Deadline deadline = {}, const char* what = "a completion");
  // Waits for the completion, and throws unless it succeeded.
  void complete(Operation& operation, const char* what);
  // Throws unless the EQ's next event is of this type.
  void expect_event(uint32_t type, const char* what);

  // As the destructor, but throws if a close fails.
  void close();

 private:
  void open_queues(const EndpointOptions& options, const fi_info& info);
  void idle(Deadline& deadline, const char* what);
  template <class Entry>
  size_t read_entries();
  size_t read_error();

  const Domain* domain_;
  bool tagged_ = false;
  Fid<fid_eq> own_eq_;
  Fid<fid_cq> own_cq_;
  Fid<fid_ep> own_srx_;
  fid_eq* eq_ = nullptr;
  fid_cq* cq_ = nullptr;
  fid_ep* srx_ = nullptr;
  Fid<fid_ep> ep_;
  fi_addr_t peer_ = FI_ADDR_UNSPEC;
  Endpoint* partner_ = nullptr;
};

}  // namespace fabtests
