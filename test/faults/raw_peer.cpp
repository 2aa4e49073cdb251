// SPDX-License-Identifier: BSD-2-Clause
#include "test/faults/raw_peer.hpp"

#include <poll.h>

#include <cstring>

#include "test/faults/peer.hpp"

namespace faults {
namespace {

constexpr int resolve_timeout_ms = 5000;

sockaddr_storage to_socket_address(const Address& address) {
  sockaddr_storage storage{};
  std::memcpy(&storage, address.bytes, address.size);
  return storage;
}

rdma_conn_param parameters(const Bytes& private_data) {
  return {.private_data = private_data.data(),
          .private_data_len = static_cast<uint8_t>(private_data.size()),
          .responder_resources = 1,
          .initiator_depth = 1,
          .retry_count = 2,
          .rnr_retry_count = 7};
}

}  // namespace

RawPeer::RawPeer(std::function<void()> meanwhile)
    : meanwhile_(std::move(meanwhile)), channel_(rdma_create_event_channel()) {
  require(channel_ != nullptr, "rdma_create_event_channel");
}

RawPeer::Id RawPeer::create_id() {
  rdma_cm_id* id = nullptr;
  check_errno(rdma_create_id(channel_.get(), &id, nullptr, RDMA_PS_TCP), "rdma_create_id");
  return Id(id);
}

RawPeer::CmEvent RawPeer::next_cm_event() {
  pollfd readable{channel_->fd, POLLIN, 0};
  for (Deadline deadline; poll(&readable, 1, 0) <= 0; deadline.pause("a connection event")) meanwhile_();
  rdma_cm_event* event = nullptr;
  check_errno(rdma_get_cm_event(channel_.get(), &event), "rdma_get_cm_event");
  const auto* data = static_cast<const std::byte*>(event->param.conn.private_data);
  CmEvent copy{event->event, event->id, {data, data + event->param.conn.private_data_len}};
  rdma_ack_cm_event(event);
  return copy;
}

void RawPeer::create_queue_pair() {
  ibv_qp_init_attr attributes{.cap = {1, receive_slots, 1, 1, 0}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
  check_errno(rdma_create_qp(id_.get(), nullptr, &attributes), "rdma_create_qp");
  queue_pair_.reset(id_.get());
  region_.reset(ibv_reg_mr(id_->pd, memory_.data(), memory_.size(), unsigned{IBV_ACCESS_LOCAL_WRITE}));
  require(region_ != nullptr, "ibv_reg_mr");
  for (size_t i = 1; i <= receive_slots; ++i) post_receive(i);
}

RawPeer::Answer RawPeer::connect(const Address& to, const Bytes& private_data) {
  id_ = create_id();
  sockaddr_storage address = to_socket_address(to);
  check_errno(
      rdma_resolve_addr(id_.get(), nullptr, reinterpret_cast<sockaddr*>(&address), resolve_timeout_ms),
      "rdma_resolve_addr");
  require(next_cm_event().type == RDMA_CM_EVENT_ADDR_RESOLVED, "the address was not resolved");
  check_errno(rdma_resolve_route(id_.get(), resolve_timeout_ms), "rdma_resolve_route");
  require(next_cm_event().type == RDMA_CM_EVENT_ROUTE_RESOLVED, "the route was not resolved");
  create_queue_pair();
  rdma_conn_param request = parameters(private_data);
  check_errno(rdma_connect(id_.get(), &request), "rdma_connect");
  CmEvent answer = next_cm_event();
  require(answer.type == RDMA_CM_EVENT_ESTABLISHED || answer.type == RDMA_CM_EVENT_REJECTED,
          "there was no answer");
  return {answer.type == RDMA_CM_EVENT_ESTABLISHED, std::move(answer.data)};
}

Address RawPeer::listen() {
  listener_ = create_id();
  const std::string host = options_for(FI_EP_MSG).source;
  sockaddr_storage address = to_socket_address(address_of(host.c_str(), 0));
  check_errno(rdma_bind_addr(listener_.get(), reinterpret_cast<sockaddr*>(&address)), "rdma_bind_addr");
  check_errno(rdma_listen(listener_.get(), 1), "rdma_listen");
  return address_of(host.c_str(), ntohs(rdma_get_src_port(listener_.get())));
}

void RawPeer::accept(const Bytes& private_data) {
  const CmEvent request = next_cm_event();
  require(request.type == RDMA_CM_EVENT_CONNECT_REQUEST, "another event came in place of a request");
  id_.reset(request.id);
  create_queue_pair();
  rdma_conn_param answer = parameters(private_data);
  check_errno(rdma_accept(id_.get(), &answer), "rdma_accept");
}

ibv_sge RawPeer::slot(size_t index, size_t length) const {
  return {reinterpret_cast<uintptr_t>(memory_.data() + index * slot_size), static_cast<uint32_t>(length),
          region_->lkey};
}

void RawPeer::post_receive(size_t index) {
  ibv_sge room = slot(index, slot_size);
  ibv_recv_wr request{.wr_id = index, .sg_list = &room, .num_sge = 1};
  ibv_recv_wr* refused = nullptr;
  check(-ibv_post_recv(id_->qp, &request, &refused), "ibv_post_recv");
}

ibv_wc RawPeer::next_completion(ibv_cq* cq) {
  ibv_wc completion{};
  for (Deadline deadline; ibv_poll_cq(cq, 1, &completion) != 1; deadline.pause("a raw completion"))
    meanwhile_();
  return completion;
}

ibv_wc_status RawPeer::post(ibv_send_wr request, size_t length) {
  ibv_sge source = slot(0, length);
  request.sg_list = &source;
  request.num_sge = length != 0 ? 1 : 0;
  ibv_send_wr* refused = nullptr;
  check(-ibv_post_send(id_->qp, &request, &refused), "ibv_post_send");
  return next_completion(id_->send_cq).status;
}

ibv_wc_status RawPeer::send(const Bytes& frame) {
  require(frame.size() <= slot_size, "the frame is too long for the test's buffer");
  std::copy(frame.begin(), frame.end(), reinterpret_cast<std::byte*>(memory_.data()));
  return post({.opcode = IBV_WR_SEND}, frame.size());
}

ibv_wc_status RawPeer::write(RemoteSlice to, size_t length) {
  return post({.opcode = IBV_WR_RDMA_WRITE, .wr = {.rdma = {to.address, static_cast<uint32_t>(to.key)}}},
              length);
}

ibv_wc_status RawPeer::read(RemoteSlice from, size_t length) {
  return post({.opcode = IBV_WR_RDMA_READ, .wr = {.rdma = {from.address, static_cast<uint32_t>(from.key)}}},
              length);
}

Bytes RawPeer::receive() {
  const ibv_wc completion = next_completion(id_->recv_cq);
  require(completion.status == IBV_WC_SUCCESS, "a raw receive failed");
  const auto* start = reinterpret_cast<const std::byte*>(memory_.data() + completion.wr_id * slot_size);
  Bytes frame(start, start + completion.byte_len);
  post_receive(completion.wr_id);
  return frame;
}

void RawPeer::await_disconnection() {
  // It is a rejection if the other end gave up before the last message of the handshake reached it.
  for (;;) {
    const rdma_cm_event_type type = next_cm_event().type;
    if (type == RDMA_CM_EVENT_DISCONNECTED || type == RDMA_CM_EVENT_REJECTED) return;
  }
}

}  // namespace faults
