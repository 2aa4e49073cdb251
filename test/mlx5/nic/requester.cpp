// SPDX-License-Identifier: BSD-2-Clause
// The sending side of a queue pair. Entries start in order and complete in order, but a read fetches its data
// only after a delay, so that later entries pass it unless they are fenced.
#include <algorithm>
#include <bit>
#include <cstring>

#include "test/mlx5/nic/queue_pair.hpp"

namespace connectx {
namespace {

constexpr size_t segment_size = 16;
constexpr uint8_t success = 0;
constexpr uint8_t endless_rnr_retries = 7;
constexpr uint32_t psn_mask = 0xffffff;
// A malformed entry is given this opcode, which no driver uses.
constexpr uint8_t malformed = 0xff;

// Takes a segment off the front. Missing bytes read as zero.
template <class T>
T take(ConstBytes& body, size_t size = sizeof(T)) {
  T segment{};
  size = std::min(size, body.size());
  std::copy_n(body.begin(), size, bytes_of(segment).begin());
  body = body.subspan(size);
  return segment;
}

bool is_atomic(uint8_t opcode) {
  return opcode == MLX5_OPCODE_ATOMIC_CS || opcode == MLX5_OPCODE_ATOMIC_FA;
}

bool has_response(uint8_t opcode) {
  return opcode == MLX5_OPCODE_RDMA_READ || is_atomic(opcode);
}

// The weakest kind of fence waits only for binds, which are never outstanding here.
bool is_fenced(const WorkRequest& request) {
  return (request.flags & 0xe0) > MLX5_WQE_CTRL_INITIATOR_SMALL_FENCE;
}

// From 10 microseconds, the times go up by turns by a half and a third. Code 0 is the longest.
Clock::duration decode_rnr_timer(uint8_t code) {
  const int step = code % 32 == 0 ? 32 : code % 32;
  return std::chrono::microseconds{step == 1 ? 10 : (step % 2 == 0 ? 20 : 30) << (step / 2 - 1)};
}

// On RoCE, a datagram's completion has this in place of the service level.
enum class Header : uint8_t { grh, ipv6, ipv4 };

Header header_for(const GidEntry& source) {
  if (source.type != IBV_GID_TYPE_ROCE_V2) return Header::grh;
  return source.gid == gid_of(ipv4_address) ? Header::ipv4 : Header::ipv6;
}

// An IPv4 header takes the last 20 of the 40 bytes.
void write_grh(Bytes grh, const mlx5_wqe_av& path, const GidEntry& entry) {
  const Gid& source = entry.gid;
  const auto put = [&](size_t offset, const uint8_t* bytes, size_t size) {
    std::memcpy(&grh[offset], bytes, size);
  };
  if (header_for(entry) != Header::ipv4) {
    grh[0] = std::byte{0x60};
    put(7, &path.hop_limit, 1);
    put(8, source.data(), source.size());
    return put(24, path.rgid, sizeof path.rgid);
  }
  grh[20] = std::byte{0x45};
  put(28, &path.hop_limit, 1);
  put(32, &source[12], 4);
  put(36, &path.rgid[12], 4);
  uint32_t sum = 0;
  for (size_t at = 20; at < grh.size(); at += 2)
    sum += std::to_integer<uint32_t>(grh[at]) << 8 | std::to_integer<uint32_t>(grh[at + 1]);
  while (sum > 0xffff) sum = (sum & 0xffff) + (sum >> 16);
  grh[30] = static_cast<std::byte>(~sum >> 8);
  grh[31] = static_cast<std::byte>(~sum);
}

}  // namespace

WorkRequest QueuePair::fetch() const {
  std::vector<std::byte> entry;
  const auto read_block = [&] {
    const uint64_t block = (fetched_ + entry.size() / MLX5_SEND_WQE_BB) % parts_.send_blocks;
    entry.resize(entry.size() + MLX5_SEND_WQE_BB);
    parts_.pages->read(uint64_t{parts_.receive_entries} * parts_.receive_stride + block * MLX5_SEND_WQE_BB,
                       std::span{entry}.last(MLX5_SEND_WQE_BB));
  };
  read_block();
  ConstBytes first = entry;
  const auto control = take<mlx5_wqe_ctrl_seg>(first);
  const uint32_t operation = be32toh(control.opmod_idx_opcode);
  const size_t size = (be32toh(control.qpn_ds) & 0xff) * segment_size;
  const auto blocks = static_cast<uint16_t>((size + MLX5_SEND_WQE_BB - 1) / MLX5_SEND_WQE_BB);
  if (size == 0 || blocks > static_cast<uint16_t>(rung_ - fetched_) ||
      be32toh(control.qpn_ds) >> 8 != number_ || static_cast<uint16_t>(operation >> 8) != fetched_) {
    return {fetched_, 1, malformed};
  }
  while (entry.size() < size) read_block();
  entry.resize(size);
  entry.erase(entry.begin(), entry.begin() + sizeof control);
  return {fetched_, blocks, static_cast<uint8_t>(operation), control.fm_ce_se, control.imm, std::move(entry)};
}

size_t QueuePair::reads_outstanding() const {
  return static_cast<size_t>(
      std::ranges::count_if(started_, [](const Started& each) { return each.message.has_value(); }));
}

bool QueuePair::start_next(Clock::time_point now) {
  if (fetched_ == rung_ || now < retry_at_) return false;
  if (!started_.empty() && started_.back().syndrome != success) return false;
  const WorkRequest request = fetch();
  // The hardware keeps the logarithm of the limit, so it rounds up, and zero allows one.
  if (has_response(request.opcode) && reads_outstanding() >= std::bit_ceil(attributes_.max_rd_atomic))
    return false;
  if (is_fenced(request) && reads_outstanding() != 0) return false;

  Started started{request.index, request.opcode, (request.flags & MLX5_WQE_CTRL_CQ_UPDATE) != 0};
  const auto syndrome = execute(request, started, now);
  if (!syndrome) return false;
  // A queue pair that is connected to itself has just flushed this entry.
  if (state() != IBV_QPS_RTS) return true;
  started.syndrome = *syndrome;
  if (started.is_signalled) ++activity.signalled;
  started_.push_back(std::move(started));
  fetched_ += request.blocks;
  timeouts_ = rnr_naks_ = 0;
  return true;
}

std::optional<uint8_t> QueuePair::execute(const WorkRequest& request, Started& started,
                                          Clock::time_point now) {
  Message message{request.opcode, (request.flags & MLX5_WQE_CTRL_SOLICITED) != 0, request.immediate, number_,
                  attributes_.dest.sl};
  ConstBytes body = request.body;
  if (request.opcode == MLX5_OPCODE_NOP) return success;
  if (parts_.type == IBV_QPT_UD) return send_datagram(message, body);
  switch (request.opcode) {
    case MLX5_OPCODE_UMR: return bind(request);
    case MLX5_OPCODE_SEND:
    case MLX5_OPCODE_SEND_IMM:
    case MLX5_OPCODE_SEND_INVAL: break;
    case MLX5_OPCODE_RDMA_WRITE:
    case MLX5_OPCODE_RDMA_WRITE_IMM:
    case MLX5_OPCODE_RDMA_READ:
    case MLX5_OPCODE_ATOMIC_CS:
    case MLX5_OPCODE_ATOMIC_FA: {
      const auto remote = take<mlx5_wqe_raddr_seg>(body);
      message.remote = {be32toh(remote.rkey), be64toh(remote.raddr), 0};
      break;
    }
    default: return MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR;
  }
  if (!has_response(request.opcode)) {
    if (const uint8_t syndrome = gather(body, message.data)) return syndrome;
    message.remote.length = message.data.size();
    return transmit(message, now);
  }

  if (is_atomic(request.opcode)) message.operands = take<mlx5_wqe_atomic_seg>(body);
  started.sink = parse_segments(body);
  for (const Segment& segment : started.sink) message.remote.length += segment.length;
  if (message.remote.length > largest_message ||
      (is_atomic(request.opcode) && message.remote.length != sizeof(uint64_t))) {
    return MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;
  }
  const auto syndrome = transmit(message, now);
  if (syndrome == success) {
    started.message = std::move(message);
    started.due = now + switches.read_delay;
  }
  return syndrome;
}

uint8_t QueuePair::gather(ConstBytes segments, std::vector<std::byte>& data) const {
  while (!segments.empty()) {
    ConstBytes rest = segments;
    const uint32_t count = be32toh(take<uint32_t>(rest));
    if ((count & MLX5_INLINE_SEG) != 0) {
      const size_t length = count & 0x3ff;
      if (length > rest.size()) return MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR;
      data.insert(data.end(), rest.data(), rest.data() + length);
      segments = segments.subspan((sizeof count + length + segment_size - 1) / segment_size * segment_size);
      continue;
    }
    const std::vector<Segment> one = parse_segments(segments.first(segment_size));
    segments = segments.subspan(segment_size);
    if (one.empty()) return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
    if (data.size() + one[0].length > largest_message) return MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;
    const auto extent = MemoryKey::translate(one[0], pd(), number_, 0);
    if (!extent) return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
    data.resize(data.size() + extent->length);
    extent->pages->read(extent->offset, std::span{data}.last(extent->length));
  }
  return success;
}

uint8_t QueuePair::bind(const WorkRequest& request) const {
  ConstBytes body = request.body;
  const auto control = take<mlx5_wqe_umr_ctrl_seg>(body);
  const auto wanted = take<mlx5_wqe_mkey_context_seg>(body);
  const auto target = take<mlx5_wqe_umr_klm_seg>(body);
  auto* window = dynamic_cast<MemoryWindow*>(MemoryKey::at_index_of(be32toh(request.immediate)));
  const bool applied = window != nullptr && window->apply_umr(*this, control, wanted, target);
  return applied ? success : uint8_t{MLX5_CQE_SYNDROME_MW_BIND_ERR};
}

uint8_t QueuePair::send_datagram(Message& message, ConstBytes body) {
  if (message.opcode != MLX5_OPCODE_SEND && message.opcode != MLX5_OPCODE_SEND_IMM)
    return MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR;
  ConstBytes peek = body;
  const bool is_extended = (be32toh(take<mlx5_wqe_av>(peek).dqp_dct) & MLX5_EXTENDED_UD_AV) != 0;
  const auto path = take<mlx5_wqe_av>(body, is_extended ? sizeof(mlx5_wqe_av) : segment_size);
  message.data.resize(sizeof(ibv_grh));
  if (const uint8_t syndrome = gather(body, message.data)) return syndrome;
  if (message.data.size() - sizeof(ibv_grh) > port.mtu_bytes()) return MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;

  const uint32_t route = be32toh(path.grh_gid_fl);
  const size_t source = route >> 20 & 0xff;
  message.has_grh = port.is_roce() || (route >> 30 & 1) != 0;
  if (message.has_grh && source >= port.gids.size()) return MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR;
  if (message.has_grh) write_grh(std::span{message.data}.first(sizeof(ibv_grh)), path, port.gids[source]);
  message.service_level =
      port.is_roce() ? static_cast<uint8_t>(header_for(port.gids[source])) : path.stat_rate_sl & 0xf;

  // A Q_Key with its top bit set stands for the sender's own.
  const uint32_t given = be32toh(path.key.qkey.qkey);
  const uint32_t qkey = given >> 31 != 0 ? attributes_.qkey : given;
  QueuePair* peer = find(be32toh(path.dqp_dct) & 0xffffff);
  const bool arrives = port.receives(be16toh(path.rlid), message.has_grh, std::to_array(path.rgid)) &&
                       peer != nullptr && peer->parts_.type == IBV_QPT_UD && peer->attributes_.qkey == qkey;
  const Answer answer = arrives ? peer->respond(message) : Answer::silence;
  if (answer == Answer::silence || answer == Answer::not_ready) trace("datagram-lost qp=%u", number_);
  if (answer == Answer::fatal_length || answer == Answer::fatal_protection) peer->enter_error();
  return success;
}

QueuePair* QueuePair::connected_peer() const {
  const auto reaches = [](const QueuePair& from, const QueuePair& to) {
    const ib_uverbs_qp_dest& path = from.attributes_.dest;
    return from.attributes_.dest_qp_num == to.number_ &&
           port.receives(path.dlid, path.is_global != 0, std::to_array(path.dgid));
  };
  QueuePair* peer = find(attributes_.dest_qp_num);
  const bool answers = peer != nullptr && (peer->state() == IBV_QPS_RTR || peer->state() == IBV_QPS_RTS) &&
                       reaches(*this, *peer) && reaches(*peer, *this);
  return answers ? peer : nullptr;
}

// Zero means that the requester waits for ever.
Clock::duration QueuePair::ack_timeout() const {
  return attributes_.timeout == 0 ? std::chrono::hours{24} : decode_timeout(attributes_.timeout % 32U);
}

std::optional<uint8_t> QueuePair::transmit(Message& message, Clock::time_point now) {
  if (timeouts_ > attributes_.retry_cnt) return MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR;
  QueuePair* peer = connected_peer();
  if (peer == nullptr || ((attributes_.sq_psn ^ peer->attributes_.rq_psn) & psn_mask) != 0) {
    ++timeouts_;
    retry_at_ = now + ack_timeout();
    return std::nullopt;
  }
  const bool is_excess = has_response(message.opcode) &&
                         reads_outstanding() >= std::bit_ceil(peer->attributes_.max_dest_rd_atomic);
  const Answer answer = is_excess ? Answer::invalid_request : peer->respond(message);
  if (answer == Answer::ack) {
    ++attributes_.sq_psn;
    ++peer->attributes_.rq_psn;
    return success;
  }
  if (answer != Answer::not_ready) {
    // The responder had answered the earlier reads before it came to this request.
    while (state() == IBV_QPS_RTS && finish_first(Clock::time_point::max())) continue;
    return deliver_nak(*peer, answer);
  }
  if (rnr_naks_++ == 0) trace("rnr qp=%u", number_);
  if (attributes_.rnr_retry != endless_rnr_retries && rnr_naks_ > attributes_.rnr_retry)
    return MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR;
  retry_at_ = now + decode_rnr_timer(peer->attributes_.min_rnr_timer);
  return std::nullopt;
}

uint8_t QueuePair::deliver_nak(QueuePair& responder, Answer answer) {
  if (answer == Answer::access_error) responder.raise(IBV_EVENT_QP_ACCESS_ERR);
  if (answer == Answer::invalid_request) responder.raise(IBV_EVENT_QP_REQ_ERR);
  responder.enter_error();
  if (answer == Answer::access_error) return MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR;
  return answer == Answer::fatal_protection ? MLX5_CQE_SYNDROME_REMOTE_OP_ERR
                                            : MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR;
}

// An atomic took effect when it started. A read sees whatever has happened since, to the bytes and to the
// key.
uint8_t QueuePair::fetch_response(Started& started) {
  Message& message = *started.message;
  if (message.opcode == MLX5_OPCODE_RDMA_READ) {
    QueuePair* peer = connected_peer();
    if (peer == nullptr) {
      started.due = Clock::now() + (attributes_.retry_cnt + 1) * ack_timeout();
      return MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR;
    }
    if (const Answer answer = peer->access(message, true); answer != Answer::ack)
      return deliver_nak(*peer, answer);
  }
  return scatter(started.sink, pd(), message.data);
}

bool QueuePair::finish_first(Clock::time_point now) {
  if (started_.empty() || started_.front().due > now) return false;
  Started first = std::move(started_.front());
  started_.pop_front();
  if (first.message && first.syndrome == success) {
    first.syndrome = fetch_response(first);
    if (first.due > now) {
      started_.push_front(std::move(first));
      return false;
    }
  }
  if (first.syndrome != success) {
    complete(*parts_.send_cq, MLX5_CQE_REQ_ERR, first.index, first.opcode, first.syndrome);
    if (parts_.type == IBV_QPT_RC) enter_error();
    if (parts_.type == IBV_QPT_UD) attributes_.qp_state = IBV_QPS_SQE;
  } else if (first.is_signalled) {
    mlx5_cqe64 entry = completion(first.index, first.opcode);
    if (first.message) entry.byte_cnt = htobe32(static_cast<uint32_t>(first.message->remote.length));
    parts_.send_cq->push(entry, MLX5_CQE_REQ);
  }
  return true;
}

}  // namespace connectx
