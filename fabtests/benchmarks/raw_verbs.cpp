// SPDX-License-Identifier: BSD-2-Clause
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include <cerrno>

#include "fabtests/benchmarks/transport.hpp"
#include "fabtests/common/failure.hpp"

namespace fabtests::bench {
namespace {

constexpr int resolve_timeout_ms = 10'000;
constexpr uint8_t most_retries = 7;

template <class T, auto destroy>
using Owner = std::unique_ptr<T, decltype([](T* object) { destroy(object); })>;
using Id = Owner<rdma_cm_id, rdma_destroy_ep>;

template <class T>
T* made(T* object, const char* what) {
  if (object == nullptr) fail(what, errno);
  return object;
}

class RawVerbs final : public Transport {
 public:
  RawVerbs(Meter& meter, const std::string& address, size_t size) : Transport(meter, size) {
    const Id listener = listen(address);
    Id active = make_id();
    sockaddr* destination = rdma_get_local_addr(listener.get());
    check_errno(rdma_resolve_addr(active.get(), nullptr, destination, resolve_timeout_ms),
                "rdma_resolve_addr");
    expect(RDMA_CM_EVENT_ADDR_RESOLVED);
    check_errno(rdma_resolve_route(active.get(), resolve_timeout_ms), "rdma_resolve_route");
    expect(RDMA_CM_EVENT_ROUTE_RESOLVED);

    rdma_conn_param parameters{.retry_count = most_retries, .rnr_retry_count = most_retries};
    check_errno(rdma_connect(equip(client, std::move(active)), &parameters), "rdma_connect");
    check_errno(rdma_accept(equip(server, Id(expect(RDMA_CM_EVENT_CONNECT_REQUEST))), &parameters),
                "rdma_accept");
    expect(RDMA_CM_EVENT_ESTABLISHED);
    expect(RDMA_CM_EVENT_ESTABLISHED);
  }

  bool receive(Side side, Slice into) override {
    ibv_qp* qp = ends_[side].id->qp;
    const uint32_t key = ends_[side].mr->lkey;
    return posted(meter().count([=] {
      ibv_sge piece{reinterpret_cast<uintptr_t>(into.data), static_cast<uint32_t>(into.size), key};
      ibv_recv_wr request{.sg_list = &piece, .num_sge = 1};
      ibv_recv_wr* refused;
      return ibv_post_recv(qp, &request, &refused);
    }));
  }

  bool send(Side side, Slice from) override {
    ibv_qp* qp = ends_[side].id->qp;
    const uint32_t key = ends_[side].mr->lkey;
    const unsigned flags = IBV_SEND_SIGNALED | (from.size <= small_size ? IBV_SEND_INLINE : 0);
    return posted(meter().count([=] {
      ibv_sge piece{reinterpret_cast<uintptr_t>(from.data), static_cast<uint32_t>(from.size), key};
      // Zeroing the rest would cost more than filling these in.
      ibv_send_wr request;
      request.wr_id = 0;
      request.next = nullptr;
      request.sg_list = &piece;
      request.num_sge = 1;
      request.opcode = IBV_WR_SEND;
      request.send_flags = flags;
      ibv_send_wr* refused;
      return ibv_post_send(qp, &request, &refused);
    }));
  }

  size_t poll(Side side) override {
    ibv_cq* cq = ends_[side].cq.get();
    ibv_wc completions[window];
    const int count = meter().count([&] { return ibv_poll_cq(cq, window, completions); });
    require(count >= 0, "ibv_poll_cq failed");
    for (int i = 0; i < count; ++i) {
      if (completions[i].status != IBV_WC_SUCCESS) fail(ibv_wc_status_str(completions[i].status));
    }
    return count;
  }

 private:
  struct End {
    Owner<ibv_pd, ibv_dealloc_pd> pd;
    Owner<ibv_mr, ibv_dereg_mr> mr;
    Owner<ibv_cq, ibv_destroy_cq> cq;
    Id id;
  };

  static bool posted(int error) {
    if (error != 0 && error != ENOMEM) fail("posting a work request", error);
    return error == 0;
  }

  Id make_id() const {
    rdma_cm_id* id = nullptr;
    check_errno(rdma_create_id(channel_.get(), &id, nullptr, RDMA_PS_TCP), "rdma_create_id");
    return Id(id);
  }

  Id listen(const std::string& address) const {
    const rdma_addrinfo hints{.ai_flags = RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP};
    rdma_addrinfo* found = nullptr;
    require(rdma_getaddrinfo(address.c_str(), nullptr, &hints, &found) == 0,
            "raw verbs needs -s with the address of an RDMA device");
    const Owner<rdma_addrinfo, rdma_freeaddrinfo> source(found);
    Id id = make_id();
    check_errno(rdma_bind_addr(id.get(), source->ai_src_addr), "rdma_bind_addr");
    check_errno(rdma_listen(id.get(), 1), "rdma_listen");
    return id;
  }

  rdma_cm_id* expect(rdma_cm_event_type type) const {
    rdma_cm_event* next = nullptr;
    check_errno(rdma_get_cm_event(channel_.get(), &next), "rdma_get_cm_event");
    const Owner<rdma_cm_event, rdma_ack_cm_event> event(next);
    if (event->event != type) fail(std::string("connecting: ") + rdma_event_str(event->event));
    return event->id;
  }

  rdma_cm_id* equip(Side side, Id id) {
    End& end = ends_[side];
    const Slice all = memory(side);
    end.pd.reset(made(ibv_alloc_pd(id->verbs), "ibv_alloc_pd"));
    end.mr.reset(
        made(ibv_reg_mr(end.pd.get(), all.data, all.size, int{IBV_ACCESS_LOCAL_WRITE}), "ibv_reg_mr"));
    end.cq.reset(made(ibv_create_cq(id->verbs, 4 * window, nullptr, nullptr, 0), "ibv_create_cq"));
    ibv_qp_init_attr attributes{.send_cq = end.cq.get(),
                                .recv_cq = end.cq.get(),
                                .cap = {2 * window, 2 * window, 1, 1, small_size},
                                .qp_type = IBV_QPT_RC};
    check_errno(rdma_create_qp(id.get(), end.pd.get(), &attributes), "rdma_create_qp");
    end.id = std::move(id);
    return end.id.get();
  }

  Owner<rdma_event_channel, rdma_destroy_event_channel> channel_{
      made(rdma_create_event_channel(), "rdma_create_event_channel")};
  std::array<End, 2> ends_;
};

}  // namespace

std::unique_ptr<Transport> open_raw_verbs(Meter& meter, const std::string& address, size_t size) {
  return std::make_unique<RawVerbs>(meter, address, size);
}

}  // namespace fabtests::bench
