// SPDX-License-Identifier: BSD-2-Clause
// The ways in which programs open and call an endpoint. A provider should be fast in all of them.
#pragma once

#include <array>
#include <string>

#include "fabtests/common/connection.hpp"

namespace fabtests::bench {

struct Match {
  uint64_t tag = 0;
  uint64_t ignore = 0;
  bool directed = false;
};

struct Shape {
  const char* name;
  // Asked for beside those that the traffic needs.
  uint64_t caps = 0;
  // By default a completion means the same for every provider.
  uint64_t send_flags = FI_TRANSMIT_COMPLETE;
  bool two_cqs = false;
  uint64_t cq_binding = 0;
  size_t cq_size = 0;
  // The most entries that one fi_cq_read asks for.
  size_t read_count = 16;
  // The operations for which a counter is bound, as well as the CQ.
  uint64_t counted = 0;
  // Whether messages come with descriptors. RMA and atomics always do.
  bool descriptors = true;
  // Whether a tagged message carries the sender's rank as CQ data.
  bool cq_data = false;
  // Whether every message that fits is injected, even where the traffic asks for a send completion.
  bool prefers_inject = false;
  Match match{};
};

inline constexpr size_t largest_read_count = 100;

// Both MPIs ask for FI_THREAD_DOMAIN, post with fi_trecv, name the source, keep the user's tag in the low
// bits, and ignore their own protocol bits. Both inject what fits, but Open MPI's shape keeps to
// fi_tsenddata, its dearer fallback, where the traffic asks for a completion.
inline constexpr Shape one_cq{.name = "one-cq"};
inline constexpr Shape two_cqs{.name = "two-cqs", .two_cqs = true};
inline constexpr Shape counters{.name = "counters", .counted = FI_SEND | FI_RECV | FI_READ | FI_WRITE};
inline constexpr Shape open_mpi{.name = "ompi",
                                .caps = FI_MSG | FI_TAGGED | FI_DIRECTED_RECV,
                                .send_flags = 0,
                                .cq_size = largest_read_count,
                                .read_count = largest_read_count,
                                .descriptors = false,
                                .cq_data = true,
                                .match = {uint64_t{3} << 34, uint64_t{1} << 32, true}};
inline constexpr Shape mpich{
    .name = "mpich",
    .caps = FI_MSG | FI_TAGGED | FI_DIRECTED_RECV | FI_MULTI_RECV | FI_RMA | FI_ATOMIC,
    .send_flags = FI_DELIVERY_COMPLETE,
    .cq_binding = FI_SELECTIVE_COMPLETION,
    .read_count = 8,
    .counted = FI_READ | FI_WRITE,
    .descriptors = false,
    .cq_data = true,
    .prefers_inject = true,
    .match = {uint64_t{4} << 31, uint64_t{0x18} << 51, true}};

const Shape& find_shape(const std::string& name);

// An enabled endpoint in a shape, with queues of its own.
class ShapedEndpoint {
 public:
  ShapedEndpoint(const Domain& domain, fi_info& info, const Shape& shape);

  fid_ep* get() const { return ep_.get(); }
  fid_eq* eq() const { return eq_.get(); }
  fid_cq* transmit_cq() const { return cq_.get(); }
  fid_cq* receive_cq() const { return second_cq_ ? second_cq_.get() : cq_.get(); }

  fi_addr_t peer = FI_ADDR_UNSPEC;

 private:
  Fid<fid_eq> eq_;
  Fid<fid_cq> cq_;
  Fid<fid_cq> second_cq_;
  Fid<fid_cntr> counter_;
  Fid<fid_ep> ep_;
};

// A client and a server that are ready to send to each other.
std::array<ShapedEndpoint, 2> open_pair(const Domain& domain, const Shape& shape);

}  // namespace fabtests::bench
