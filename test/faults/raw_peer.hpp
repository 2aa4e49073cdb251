// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <rdma/rdma_cma.h>
#include <cstring>

#include <memory>
#include <optional>

#include "test/faults/runner.hpp"

namespace faults {

using Bytes = std::vector<std::byte>;

// The bytes of some plain values, one after another.
template <class... Parts>
Bytes join(const Parts&... parts) {
  Bytes bytes;
  const auto append = [&](const auto& part) {
    if constexpr (requires { part.data(); }) {
      bytes.insert(bytes.end(), part.begin(), part.end());
    } else {
      for (const std::byte each : std::as_bytes(std::span{&part, 1})) bytes.push_back(each);
    }
  };
  (append(parts), ...);
  return bytes;
}

// A plain value at some offset in a frame.
template <class T>
T load(const Bytes& frame, size_t offset = 0) {
  require(frame.size() >= offset + sizeof(T), "a frame is too short for its fields");
  T value;
  std::memcpy(&value, &frame[offset], sizeof value);
  return value;
}

// One connection on bare verbs, which sends whatever it is told to.
class RawPeer {
 public:
  struct Answer {
    bool is_accepted;
    Bytes data;
  };

  // `meanwhile` progresses the endpoint under test, which is in this thread.
  explicit RawPeer(std::function<void()> meanwhile);

  Answer connect(const Address& to, const Bytes& private_data);
  Address listen();
  void accept(const Bytes& private_data);

  // Each waits for its completion, and returns the status.
  ibv_wc_status send(const Bytes& frame);
  ibv_wc_status write(RemoteSlice to, size_t length);
  ibv_wc_status read(RemoteSlice from, size_t length);
  Bytes receive();
  void await_disconnection();

 private:
  static constexpr size_t slot_size = 16384;
  static constexpr size_t receive_slots = 16;

  template <auto destroy>
  struct Destroy {
    void operator()(auto* object) const { destroy(object); }
  };
  template <class T, auto destroy>
  using Owner = std::unique_ptr<T, Destroy<destroy>>;
  using Id = Owner<rdma_cm_id, rdma_destroy_id>;

  struct CmEvent {
    rdma_cm_event_type type;
    rdma_cm_id* id;
    Bytes data;
  };

  Id create_id();
  CmEvent next_cm_event();
  void create_queue_pair();
  ibv_sge slot(size_t index, size_t length) const;
  void post_receive(size_t index);
  ibv_wc_status post(ibv_send_wr request, size_t length);
  ibv_wc next_completion(ibv_cq* cq);

  std::function<void()> meanwhile_;
  Mapping memory_{(receive_slots + 1) * slot_size};
  Owner<rdma_event_channel, rdma_destroy_event_channel> channel_;
  Id listener_;
  Id id_;
  Owner<ibv_mr, ibv_dereg_mr> region_;
  Owner<rdma_cm_id, rdma_destroy_qp> queue_pair_;
};

}  // namespace faults
