// SPDX-License-Identifier: BSD-2-Clause

// Holds the direct path to libmlx5. Two queue pairs, each connected to itself, get the same random requests:
// one through libmlx5, and one through our code. Their queues, doorbell records, BlueFlame buffers and
// completions must then be the same, but for the numbers that name the objects.
#include <algorithm>
#include <array>
#include <map>
#include <random>

#include "fabtests/common/deadline.hpp"
#include "test/mlx5/checks/rig.hpp"
#include "test/mlx5/lockstep.hpp"
#include "transport/mlx5/completion_queue.hpp"

namespace connectx_checks {
namespace {

namespace mlx5 = forkverbs::transport::mlx5;
using fabtests::check;
using forkverbs::verbs::WorkRequest;
using Words = std::vector<uint32_t>;

constexpr uint32_t depth = 16;

struct Request {
  WorkRequest work;
  std::vector<ibv_sge> parts;
  bool is_inline;
};

// One queue pair with all that it uses, in a thread domain.
class Subject {
 public:
  Subject(Side& side, bool is_direct) : side_{side}, is_direct_{is_direct} {
    ibv_td_init_attr no_attributes{};
    td_ = own(
        ibv_alloc_td(side.context.get(), &no_attributes), +[](ibv_td* td) { return ibv_dealloc_td(td); });
    ibv_parent_domain_init_attr parent{side.pd.get(), td_.get()};
    pd_ = own(ibv_alloc_parent_domain(side.context.get(), &parent), ibv_dealloc_pd);
    cq_ =
        own(ibv_create_cq(side.context.get(), 4 * depth - 1, nullptr, side.channel.get(), 0), ibv_destroy_cq);
    ibv_srq_init_attr receives{.attr = {depth, 1}};
    srq_ = own(ibv_create_srq(pd_.get(), &receives), ibv_destroy_srq);
    ibv_qp_init_attr_ex wanted{.send_cq = cq_.get(),
                               .recv_cq = cq_.get(),
                               .srq = srq_.get(),
                               .cap = {depth, 0, 2, 0, 216},
                               .qp_type = IBV_QPT_RC,
                               .comp_mask = IBV_QP_INIT_ATTR_PD,
                               .pd = pd_.get()};
    qp_ = own(ibv_create_qp_ex(side.context.get(), &wanted), ibv_destroy_qp);
    std::swap(side.qp, qp_);
    side.connect(side.qp->qp_num);
    std::swap(side.qp, qp_);
    // Both subjects' keys must begin with the same low byte.
    while (!window_ || (window_->rkey & 0xffU) != 0)
      window_ = own(
          ibv_alloc_mw(side.pd.get(), IBV_MW_TYPE_2), +[](ibv_mw* window) { return ibv_dealloc_mw(window); });
    mlx5dv_obj objects{
        .qp = {qp_.get(), &qp_layout_}, .cq = {cq_.get(), &cq_layout_}, .srq = {srq_.get(), &srq_layout_}};
    check(-mlx5dv_init_obj(&objects, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ | MLX5DV_OBJ_SRQ), "mlx5dv_init_obj");
    fabtests::require(!is_direct || (mlx5::is_available() && direct_cq_.open(cq_.get()) &&
                                     direct_receives_.open(srq_.get()) &&
                                     direct_sends_.open(qp_.get(), blue_flame_, direct_receives_)),
                      "the direct path did not open");
  }

  // With one doorbell. `rings_later` makes that a call of its own.
  void post(std::vector<Request> batch, bool rings_later) {
    std::vector<ibv_send_wr> chain(batch.size());
    uint32_t key = window_->rkey;
    for (size_t i = 0; i < batch.size(); ++i) {
      auto& [work, parts, is_inline] = batch[i];
      const ibv_mw_bind_info range{side_.mr.get(), work.remote_address, 100, IBV_ACCESS_REMOTE_READ};
      if (work.opcode == IBV_WR_BIND_MW) work.remote_key = key = ibv_inc_rkey(key);
      if (work.opcode == IBV_WR_SEND_WITH_INV) work.immediate = key;
      ibv_send_wr& wr = chain[i] = {work.id,      i + 1 < batch.size() ? &chain[i + 1] : nullptr,
                                    parts.data(), static_cast<int>(parts.size()),
                                    work.opcode,  work.flags | (is_inline ? IBV_SEND_INLINE : 0)};
      wr.imm_data = work.opcode == IBV_WR_SEND_WITH_INV ? work.immediate : htobe32(work.immediate);
      wr.wr.rdma = {work.remote_address, work.remote_key};
      wr.bind_mw = {window_.get(), key, range};
      if (!is_direct_) continue;
      const bool more = rings_later || wr.next != nullptr;
      if (work.opcode == IBV_WR_BIND_MW) {
        direct_sends_.add_bind(work, *window_, range);
      } else if (is_inline) {
        direct_sends_.post_inline(work, inline_bytes(work, parts[0]), more);
      } else {
        direct_sends_.post(work, parts, more);
      }
    }
    ibv_send_wr* refused = nullptr;
    if (is_direct_) direct_sends_.ring();
    if (!is_direct_) check(-ibv_post_send(qp_.get(), chain.data(), &refused), "ibv_post_send");
    window_->rkey = key;
  }

  bool try_receives(ibv_recv_wr* first) {
    ibv_recv_wr* refused = nullptr;
    return is_direct_ ? direct_receives_.post(first) == nullptr
                      : ibv_post_srq_recv(srq_.get(), first, &refused) == 0;
  }

  void arm() {
    if (is_direct_) return direct_cq_.arm(std::exchange(events_, 0));
    check(-ibv_req_notify_cq(cq_.get(), 0), "ibv_req_notify_cq");
  }
  void take_event() {
    ibv_cq* cq = nullptr;
    void* context = nullptr;
    fabtests::require(is_readable(side_.channel->fd, 10'000) &&
                          ibv_get_cq_event(side_.channel.get(), &cq, &context) == 0 && cq == cq_.get(),
                      "no event came");
    ibv_ack_cq_events(cq, 1);
    ++events_;
  }

  // The fields that the provider reads, and the bytes received, in order of id.
  Words completions(const connectx::Lockstep& nic, size_t count) {
    std::map<uint64_t, Words> all;
    for (fabtests::Deadline deadline; all.size() < count;) {
      ibv_wc done{};
      if (!poll(done)) {
        nic.step();
        deadline.pause("a completion");
        continue;
      }
      Words& words = all[done.wr_id] = {done.status, done.qp_num << 8U};
      if (done.status != IBV_WC_SUCCESS || forkverbs::verbs::is_send(done.wr_id)) continue;
      words.insert(words.end(),
                   {done.opcode, done.byte_len, done.wc_flags & (IBV_WC_WITH_IMM | IBV_WC_WITH_INV),
                    (done.wc_flags & (IBV_WC_WITH_IMM | IBV_WC_WITH_INV)) != 0 ? done.imm_data : 0});
      auto* buffer = reinterpret_cast<uint8_t*>(done.wr_id);
      words.insert(words.end(), buffer, buffer + std::min(done.byte_len, 64U));
      std::fill_n(buffer, 64, 0);
    }
    Words joined;
    for (const auto& [id, words] : all) {
      joined.push_back(static_cast<uint32_t>(id));
      joined.insert(joined.end(), words.begin(), words.end());
    }
    return joined;
  }

  // The numbers of the queue pair and of the window.
  std::array<uint32_t, 2> names() const { return {qp_->qp_num, window_->rkey >> 8U}; }
  Words send_queue() const {
    return read(qp_layout_.sq.buf, size_t{qp_layout_.sq.wqe_cnt} * qp_layout_.sq.stride);
  }
  Words blue_flame() const { return read(qp_layout_.bf.reg, 2 * size_t{qp_layout_.bf.size}); }
  // So that no part of a stale number shows in the padding of a later entry.
  void clear() const {
    std::memset(qp_layout_.sq.buf, 0, size_t{qp_layout_.sq.wqe_cnt} * qp_layout_.sq.stride);
    std::memset(qp_layout_.bf.reg, 0, 2 * size_t{qp_layout_.bf.size});
  }
  Words receive_queue() const {
    return read(srq_layout_.buf, (srq_layout_.tail + size_t{1}) * srq_layout_.stride);
  }
  Words records() const {
    return {qp_layout_.dbrec[MLX5_SND_DBR], *srq_layout_.dbrec, cq_layout_.dbrec[0], cq_layout_.dbrec[1]};
  }
  // What arming last wrote to the device, less this CQ's number.
  uint64_t arm_register() const {
    return be64toh(*reinterpret_cast<uint64_t*>(static_cast<char*>(cq_layout_.cq_uar) + MLX5_CQ_DOORBELL)) ^
           cq_layout_.cqn;
  }

 private:
  // A send is built in place where it can be, as the provider does.
  std::span<const std::byte> inline_bytes(const WorkRequest& work, const ibv_sge& part) const {
    const auto* bytes = reinterpret_cast<const std::byte*>(part.addr);
    std::byte* space = work.is_rdma() ? nullptr : direct_sends_.inline_space();
    return {space != nullptr ? static_cast<std::byte*>(std::memcpy(space, bytes, part.length)) : bytes,
            part.length};
  }

  bool poll(ibv_wc& done) {
    if (!is_direct_) return ibv_poll_cq(cq_.get(), 1, &done) == 1;
    const mlx5_cqe64* entry = direct_cq_.peek();
    if (entry == nullptr) return false;
    mlx5::Completion{*entry}.translate(direct_sends_, done);
    direct_cq_.pop();
    direct_cq_.release();
    return true;
  }

  static Words read(const void* start, size_t size) {
    Words words(size / sizeof(uint32_t));
    std::memcpy(words.data(), start, size);
    for (uint32_t& word : words) word = be32toh(word);
    return words;
  }

  Side& side_;
  bool is_direct_;
  Owned<ibv_td> td_{nullptr, nullptr};
  Owned<ibv_pd> pd_{nullptr, nullptr};
  Owned<ibv_cq> cq_{nullptr, nullptr};
  Owned<ibv_srq> srq_{nullptr, nullptr};
  Owned<ibv_qp> qp_{nullptr, nullptr};
  Owned<ibv_mw> window_{nullptr, nullptr};
  mlx5dv_qp qp_layout_{};
  mlx5dv_cq cq_layout_{};
  mlx5dv_srq srq_layout_{};
  mlx5::BlueFlame blue_flame_;
  mlx5::SendQueue direct_sends_;
  mlx5::SharedReceiveQueue direct_receives_;
  mlx5::CompletionQueue direct_cq_;
  unsigned events_ = 0;
};

// What one round leaves to be compared, by name.
using Traces = std::map<std::string, Words>;

class Direct : public testing::Test {
 protected:
  struct Round {
    std::vector<Request> batch;
    size_t receives = 0;
    size_t completions = 0;
    bool rings_later;
    bool arms;
  };

  void SetUp() override {
    for (size_t i = 0; i < page; ++i) side_.memory.data()[i] = static_cast<char>(random_());
  }

  uint32_t below(size_t bound) { return random_() % bound; }

  // Sources are in the first page, receive buffers in the next two, and what RDMA writes in the last.
  Request any_request() {
    const auto opcode =
        std::array{IBV_WR_SEND,     IBV_WR_SEND, IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM,
                   IBV_WR_RDMA_READ}[below(6)];
    const bool reads = opcode == IBV_WR_RDMA_READ;
    Request one{
        {opcode, 0, 0, static_cast<uint32_t>(random_()), side_.mr->rkey, side_.address(reads ? 0 : 3 * page)},
        {},
        !reads && below(2) == 0};
    for (size_t parts = one.is_inline ? 1 : below(3); parts != 0; --parts)
      one.parts.push_back(
          side_.bytes((reads ? 3 * page + 1024 : 0) + below(1024), 1 + below(one.is_inline ? 252 : 200)));
    return one;
  }

  Round any_round() {
    Round round{.rings_later = below(4) == 0, .arms = below(8) == 0};
    for (size_t count = below(2) == 0 ? 1 : 1 + below(6); count != 0; --count)
      round.batch.push_back(any_request());
    if (below(6) == 0) {
      round.batch.insert(round.batch.begin(),
                         {{.opcode = IBV_WR_BIND_MW, .remote_address = side_.address(below(100))}});
      round.batch.push_back({{IBV_WR_SEND_WITH_INV}, {side_.bytes(0, 9)}, below(2) == 0});
    }
    for (Request& one : round.batch) {
      WorkRequest& work = one.work;
      work.id = next_id_ += 2;
      work.flags = (&one == &round.batch.back() || below(3) == 0 ? IBV_SEND_SIGNALED : 0) |
                   (below(8) == 0 ? IBV_SEND_FENCE : 0);
      const bool is_received = work.opcode == IBV_WR_SEND || work.opcode == IBV_WR_SEND_WITH_INV ||
                               work.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
      round.receives += is_received ? 1 : 0;
      round.completions += (is_received ? 1 : 0) + ((work.flags & IBV_SEND_SIGNALED) != 0 ? 1 : 0);
    }
    return round;
  }

  Traces play(Subject& subject, const Round& round) {
    std::array<ibv_sge, depth> buffers;
    std::array<ibv_recv_wr, depth> receives;
    for (size_t i = 0; i < round.receives; ++i) {
      buffers[i] = side_.bytes(page + i * 512, 512);
      receives[i] = {buffers[i].addr, i + 1 < round.receives ? &receives[i + 1] : nullptr, &buffers[i], 1};
    }
    EXPECT_TRUE(round.receives == 0 || subject.try_receives(receives.data()));
    Traces traces;
    if (round.arms) {
      subject.arm();
      traces["arming"] = {static_cast<uint32_t>(subject.arm_register() >> 32U),
                          static_cast<uint32_t>(subject.arm_register())};
    }
    subject.post(round.batch, round.rings_later);
    traces["send queue"] = subject.send_queue();
    traces["BlueFlame buffers"] = subject.blue_flame();
    traces["completions"] = subject.completions(nic_, round.completions);
    if (round.arms) subject.take_event();
    traces["receive queue"] = subject.receive_queue();
    traces["doorbell records"] = subject.records();
    subject.clear();
    return traces;
  }

  // An object's number stands in the upper 24 bits of a word.
  void expect_the_same(const Round& round) {
    const Traces expected = play(libmlx5_, round);
    for (auto& [name, ours] : play(direct_, round)) {
      const Words& theirs = expected.at(name);
      for (size_t i = 0; i < std::min(ours.size(), theirs.size()); ++i) {
        for (size_t object = 0; object < 2; ++object) {
          if (ours[i] >> 8U == direct_.names()[object] && theirs[i] >> 8U == libmlx5_.names()[object])
            ours[i] = (theirs[i] & ~0xffU) | (ours[i] & 0xffU);
        }
      }
      ASSERT_EQ(ours.size(), theirs.size()) << name;
      const auto [our_word, their_word] = std::ranges::mismatch(ours, theirs);
      ASSERT_TRUE(our_word == ours.end()) << name << ", word " << our_word - ours.begin() << std::hex << ": "
                                          << *our_word << ", not " << *their_word;
    }
  }

  std::mt19937 random_{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp): it must repeat
  uint64_t next_id_ = 1;
  Side side_;
  Subject libmlx5_{side_, false};
  Subject direct_{side_, true};
  connectx::Lockstep nic_;
};

// Enough for the 16-bit index of the send queue to wrap.
TEST_F(Direct, WritesAndReadsWhatLibmlx5Does) {
  for (int round = 0; round < 20'000 && !HasFailure(); ++round) {
    SCOPED_TRACE(round);
    expect_the_same(any_round());
  }
}

TEST_F(Direct, ReportsFailuresAsLibmlx5Does) {
  const Request denied{{IBV_WR_RDMA_WRITE, 0, 1, 0, side_.mr->rkey + 0x100, side_.address()},
                       {side_.bytes(0, 8)}};
  const Request flushed{{IBV_WR_SEND, 0, 3}, {side_.bytes(0, 8)}, true};
  expect_the_same({{denied, flushed}, 0, 2});
}

TEST_F(Direct, RefusesWhatTheReceiveQueueHasNoRoomFor) {
  ibv_sge buffer = side_.bytes(page, 8);
  ibv_recv_wr one{.sg_list = &buffer, .num_sge = 1};
  const auto room_in = [&](Subject& subject) {
    size_t posted = 0;
    while (subject.try_receives(&one)) ++posted;
    return posted;
  };
  EXPECT_EQ(room_in(direct_), room_in(libmlx5_));
}

}  // namespace
}  // namespace connectx_checks
