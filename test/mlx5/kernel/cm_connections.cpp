// SPDX-License-Identifier: BSD-2-Clause
// The exchange of REQ, REP, RTU, REJ, DREQ and DREP, with both of its sides.
#include <infiniband/verbs.h>

#include <cinttypes>
#include <cstring>

#include "test/mlx5/kernel/cm.hpp"

namespace connectx {
namespace {

// The private data that each message carries. The receiver is always given all of it.
constexpr uint8_t request_data_size = 92;
constexpr uint8_t reply_data_size = 196;
constexpr uint8_t reject_data_size = 148;

constexpr uint8_t rejected_for_timeout = 4;
constexpr uint8_t invalid_service_id = 8;
constexpr uint8_t consumer_reject = 28;

constexpr Clock::duration response_timeout = decode_timeout(20);
constexpr unsigned attempts = 16;

// How a request by IP begins its private data.
struct IpHeader {
  uint8_t version;
  uint8_t ip_version;
  uint16_t port;
  Gid source;
  Gid destination;
};

// In the header, an IPv4 address has only zeros before it.
Gid header_form(const CmAddress& address) {
  Gid host = address.host();
  if (address.family() == AF_INET) host[10] = host[11] = 0;
  return host;
}

CmAddress ip_address(const IpHeader& header, const Gid& host, uint16_t port_number) {
  CmAddress address;
  address.any.sa_family = header.ip_version >> 4 == 4 ? AF_INET : AF_INET6;
  address.set_host(host);
  address.set_port_number(port_number);
  return address;
}

CmAddress ib_address(const Gid& gid) {
  CmAddress address{.ib = {AF_IB, htobe16(default_pkey)}};
  address.set_host(gid);
  return address;
}

// What one side may start is what the other must answer.
rdma_ucm_conn_param as_received(rdma_ucm_conn_param sent, uint8_t data_size) {
  std::swap(sent.responder_resources, sent.initiator_depth);
  std::fill(sent.private_data + sent.private_data_len, std::end(sent.private_data), 0);
  sent.private_data_len = data_size;
  sent.retry_count = std::min<uint8_t>(sent.retry_count, 7);
  sent.rnr_retry_count = std::min<uint8_t>(sent.rnr_retry_count, 7);
  return sent;
}

void deliver(const std::weak_ptr<CmId>& receiver, const std::function<void(CmId&)>& message,
             unsigned attempt) {
  after(attempt == 0 ? Clock::duration{} : response_timeout, [=] {
    const auto id = receiver.lock();
    if (id && port.is_up) return message(*id);
    if (id && attempt + 1 < attempts) deliver(receiver, message, attempt + 1);
  });
}

}  // namespace

struct CmId::ConnectRequest {
  IpHeader header() const {
    IpHeader header;
    std::memcpy(&header, parameters.private_data, sizeof header);
    return header;
  }

  rdma_ucm_conn_param parameters;
  rdma_ucm_ece ece;
  Path path;
};

void CmId::send_to_peer(const std::function<void(CmId&)>& message) const {
  deliver(peer_, message, 0);
}

void CmId::connect(const rdma_ucm_conn_param& parameters, const rdma_ucm_ece& ece) {
  require(parameters.valid != 0 && state_ == State::route_resolved, EINVAL);
  require(qp_type_ == IBV_QPT_RC, EOPNOTSUPP);
  const size_t offset = source_.family() == AF_IB ? 0 : sizeof(IpHeader);
  require(offset + parameters.private_data_len <= request_data_size, EINVAL);
  trace("connect pid=%d qp=%u service-id=%#" PRIx64 " private-data=%u ece-vendor=%#x ece=%#x", creator_,
        parameters.qp_num, path_->service_id, parameters.private_data_len, ece.vendor_id, ece.attr_mod);

  ConnectRequest request{as_received(parameters, request_data_size), ece, *path_};
  uint8_t* data = request.parameters.private_data;
  std::memmove(data + offset, data, request_data_size - offset);
  // The kernel writes the header's version even for AF_IB, over the program's first byte.
  const IpHeader header{0, static_cast<uint8_t>(source_.family() == AF_INET ? 4 << 4 : 6 << 4),
                        htobe16(source_.port_number()), header_form(source_), header_form(destination_)};
  std::memcpy(data, &header, std::max(offset, sizeof header.version));
  agreed_ = parameters;
  agreed_.retry_count = request.parameters.retry_count;
  state_ = State::request_sent;
  send_request(request, 0);
}

// The kernel reads the private data as an IP header whatever the family, unless its IP version is unknown.
CmId* CmId::find_listener(const ConnectRequest& request, uint8_t& reason) {
  const IpHeader header = request.header();
  const bool is_ip = header.ip_version >> 4 == 4 || header.ip_version >> 4 == 6;
  const CmAddress wanted = ip_address(header, header.destination, 0);
  const bool is_here = port.link != Link::infiniband &&
                       wanted.host() == gid_of(wanted.family() == AF_INET ? ipv4_address : ipv6_address);
  reason = invalid_service_id;
  for (const auto& [_, id] : all()) {
    const CmAddress& own = id->source_;
    if (id->state_ != State::listening || id->service_id_of(own) != request.path.service_id) continue;
    reason = consumer_reject;
    if (id->qp_type_ != IBV_QPT_RC || (is_ip && !is_here)) continue;
    if (own.family() == AF_IB) return id;
    if (is_ip && (own.family() == wanted.family() || (own.is_wildcard() && !*id->is_single_family_)))
      return id;
  }
  return nullptr;
}

void CmId::send_request(const ConnectRequest& request, unsigned attempt) {
  later(attempt == 0 ? Clock::duration{} : response_timeout, [=](CmId& self) {
    if (attempt == attempts) {
      self.close(false);
      return self.report(CmEvent::unreachable, -ETIMEDOUT);
    }
    uint8_t reason = 0;
    CmId* listener = find_listener(request, reason);
    // A listener whose backlog is full says nothing, and the request is sent again.
    if (!port.receives(request.path.lid, port.is_roce(), request.path.destination) ||
        (listener != nullptr && listener->file->unread_requests(*listener) >= listener->backlog_))
      return self.send_request(request, attempt + 1);
    if (listener == nullptr) return self.receive_reject(reason, {});
    const auto accepted =
        std::make_shared<CmId>(*listener->file, listener->creator_, 0, listener->port_space_, IBV_QPT_RC);
    listener->file->adopt(accepted);
    accepted->receive_request(*listener, self, request);
  });
}

void CmId::receive_request(CmId& listener, CmId& caller, const ConnectRequest& request) {
  peer_ = caller.weak_from_this();
  caller.peer_ = weak_from_this();
  send_psn_ = caller.receive_psn_;
  agreed_ = request.parameters;
  path_ = request.path;
  std::swap(path_->source, path_->destination);
  has_device_ = true;
  state_ = State::request_received;

  rdma_ucm_conn_param shown = request.parameters;
  if (listener.source_.family() == AF_IB) {
    // A request does not carry the caller's service id, so that stays zero.
    destination_ = ib_address(path_->destination);
    source_ = ib_address(path_->source);
    source_.ib.sib_sid = htobe64(path_->service_id);
    source_.ib.sib_sid_mask = ~uint64_t{0};
  } else {
    const IpHeader header = request.header();
    destination_ = ip_address(header, header.source, be16toh(header.port));
    source_ = ip_address(header, header.destination, static_cast<uint16_t>(path_->service_id));
    shown.private_data_len -= sizeof header;
    std::memmove(shown.private_data, shown.private_data + sizeof header, request_data_size);
  }
  file->queue(listener, {listener.user_id_,
                         number_,
                         static_cast<uint32_t>(CmEvent::connect_request),
                         0,
                         {shown},
                         0,
                         request.ece});
}

// Without parameters, this is the caller's confirmation of a reply.
void CmId::accept(const rdma_ucm_accept& command) {
  const rdma_ucm_conn_param& parameters = command.conn_param;
  const bool is_reply = parameters.valid != 0;
  if (state_ != (is_reply ? State::request_received : State::reply_received) ||
      parameters.private_data_len > reply_data_size) {
    if (is_connecting()) send_reject(consumer_reject);
    throw Refusal{EINVAL};
  }
  if (!is_reply) {
    state_ = State::established;
    return send_to_peer([](CmId& peer) {
      if (peer.state_ == State::reply_sent) peer.notify_established();
    });
  }

  trace("accept pid=%d qp=%u private-data=%u ece-vendor=%#x ece=%#x", creator_, parameters.qp_num,
        parameters.private_data_len, command.ece.vendor_id, command.ece.attr_mod);
  user_id_ = command.uid;
  agreed_.responder_resources = parameters.responder_resources;
  agreed_.initiator_depth = parameters.initiator_depth;
  state_ = State::reply_sent;
  send_to_peer(
      [reply = as_received(parameters, reply_data_size), ece = command.ece, psn = receive_psn_](CmId& peer) {
        if (peer.state_ != State::request_sent) return;
        const uint8_t retry_count = peer.agreed_.retry_count;
        peer.agreed_ = reply;
        peer.agreed_.retry_count = retry_count;
        peer.send_psn_ = psn;
        peer.state_ = State::reply_received;
        peer.report(CmEvent::connect_response, 0, reply, ece);
      });
}

void CmId::notify_established() {
  require(state_ == State::reply_sent, state_ == State::established ? EISCONN : EINVAL);
  state_ = State::established;
  report(CmEvent::established);
}

void CmId::reject(uint8_t reason, ConstBytes data) {
  constexpr uint8_t unsupported_ece = 35;
  require(reason == 0 || reason == consumer_reject || reason == unsupported_ece, EINVAL);
  require(is_connecting() && data.size() <= reject_data_size, EINVAL);
  send_reject(reason != 0 ? reason : consumer_reject, data);
}

void CmId::send_reject(uint8_t reason, ConstBytes data) {
  close(false);
  send_to_peer([reason, copy = std::vector(data.begin(), data.end())](CmId& peer) {
    if (peer.is_connecting() || peer.state_ == State::established || peer.state_ == State::disconnect_sent)
      peer.receive_reject(reason, copy);
  });
}

void CmId::receive_reject(uint8_t reason, ConstBytes data) {
  trace("rejected pid=%d reason=%u", creator_, reason);
  close(false);
  rdma_ucm_conn_param parameters{.private_data_len = reject_data_size};
  std::ranges::copy(data, bytes_of(parameters.private_data).begin());
  report(CmEvent::rejected, reason, parameters);
}

void CmId::close(bool has_timewait) {
  state_ = State::closed;
  if (has_timewait)
    later(decode_timeout(packet_lifetime + 1), [](CmId& id) { id.report(CmEvent::timewait_exit); });
}

// The kernel does not answer a DREQ by itself. The side that sent it hears nothing until the other program
// disconnects too, or destroys its id.
void CmId::disconnect() {
  require(state_ >= State::request_sent, EINVAL);
  if (state_ == State::disconnect_received) {
    close(true);
    send_to_peer([](CmId& peer) {
      if (peer.state_ == State::disconnect_sent) peer.finish_disconnect(0);
    });
  } else if (state_ == State::established) {
    state_ = State::disconnect_sent;
    later(attempts * response_timeout, [](CmId& id) { id.finish_disconnect(-ETIMEDOUT); });
    const auto peer = peer_.lock();
    if (port.is_up && (!peer || peer->state_ == State::closed)) {
      return later({}, [](CmId& id) { id.finish_disconnect(0); });
    }
    send_to_peer([](CmId& other) {
      const bool crossed = other.state_ == State::disconnect_sent;
      if (!crossed && other.state_ != State::established && other.state_ != State::reply_sent) return;
      other.state_ = State::disconnect_received;
      other.report(CmEvent::disconnected);
    });
  }
}

void CmId::finish_disconnect(int status) {
  close(true);
  report(CmEvent::disconnected, status);
}

// What the kernel sends for an id that is destroyed, as when its process dies.
void CmId::hang_up() {
  if (is_connecting()) send_reject(state_ == State::request_sent ? rejected_for_timeout : consumer_reject);
  if (state_ == State::established || state_ == State::disconnect_received) disconnect();
}

ib_uverbs_qp_attr CmId::qp_attributes(uint32_t qp_state) const {
  ib_uverbs_qp_attr qp{.qp_attr_mask = IBV_QP_STATE, .qp_state = qp_state, .port_num = 1};
  constexpr uint32_t place = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
  if (state_ < State::request_sent) {
    constexpr uint32_t udp_qkey = 0x01234567;
    qp.qp_attr_mask |= place | (qp_type_ == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
    qp.qkey = udp_qkey;
    return qp;
  }
  require(state_ <= State::established, EINVAL);
  if (qp_state == IBV_QPS_INIT) {
    qp.qp_attr_mask |= place | IBV_QP_ACCESS_FLAGS;
    qp.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
    if (agreed_.responder_resources != 0)
      qp.qp_access_flags |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    return qp;
  }
  require(state_ != State::request_sent && (qp_state == IBV_QPS_RTR || qp_state == IBV_QPS_RTS), EINVAL);
  if (qp_state == IBV_QPS_RTS) {
    qp.qp_attr_mask |=
        IBV_QP_SQ_PSN | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT;
    qp.sq_psn = send_psn_;
    qp.retry_cnt = agreed_.retry_count;
    qp.rnr_retry = agreed_.rnr_retry_count;
    qp.max_rd_atomic = agreed_.initiator_depth;
    qp.timeout = ack_timeout_;
    return qp;
  }
  // The RNR timer is left at zero, which means 655 ms.
  qp.qp_attr_mask |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                     IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  qp.ah_attr = {.dlid = port.lid(), .sl = path_->service_level, .is_global = port.is_roce(), .port_num = 1};
  if (port.is_roce()) {
    qp.ah_attr.grh = {
        .sgid_index = *port.index_of(path_->source), .hop_limit = 64, .traffic_class = path_->traffic_class};
    std::ranges::copy(path_->destination, qp.ah_attr.grh.dgid);
  }
  qp.path_mtu = port.mtu();
  qp.dest_qp_num = agreed_.qp_num;
  qp.rq_psn = receive_psn_;
  qp.max_dest_rd_atomic = agreed_.responder_resources;
  return qp;
}

}  // namespace connectx
