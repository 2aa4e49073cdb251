// SPDX-License-Identifier: BSD-2-Clause
// Faults that only the device can report, and what a child inherits beyond what the fork suite shows.
#include <dlfcn.h>
#include <infiniband/verbs.h>

#include "fabtests/common/process.hpp"
#include "test/device/msg_support.hpp"

namespace {

ibv_qp* newest_queue_pair = nullptr;
ibv_qp* previous_queue_pair = nullptr;

}  // namespace

// Stands between the plugin and libibverbs, so that a test can harm a queue pair behind the provider's back.
// However it was created, a queue pair leaves the reset state through this call.
extern "C" [[gnu::visibility("default")]] int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask) {
  if (qp->state == IBV_QPS_RESET) previous_queue_pair = std::exchange(newest_queue_pair, qp);
  return reinterpret_cast<decltype(&ibv_modify_qp)>(dlsym(RTLD_NEXT, "ibv_modify_qp"))(qp, attr, attr_mask);
}

namespace msg_test {
namespace {

class MsgFaults : public Msg {
 protected:
  Buffer buffer{domain, 4096};
};

TEST_F(MsgFaults, AnOverrunThatTheDeviceReportsFailsTheEndpointAndAllItsWork) {
  constexpr size_t receives = 32;
  const BarePair pair(domain);
  if (ibv_resize_cq(newest_queue_pair->recv_cq, 2) != 0) GTEST_SKIP() << "this device cannot shrink a CQ";
  for (size_t i = 0; i < receives; ++i) {
    check(fi_recv(pair.server.ep.get(), buffer.data(), 8, buffer.slice().desc, 0, &buffer), "fi_recv");
  }
  for (size_t i = 0; i < receives / 2; ++i) check(fi_inject(pair.client.ep.get(), "x", 1, 0), "fi_inject");
  const Notice notice = next_notice(pair.server.eq.get());
  EXPECT_EQ(notice.error, FI_EOVERRUN);
  EXPECT_EQ(notice.subject, &pair.server.ep->fid);
  EXPECT_EQ(next_notice(pair.server.eq.get()).type, FI_SHUTDOWN);
  size_t overrun = 0;
  for (size_t i = 0; i < receives; ++i) overrun += next_completion(pair.server.rx.get()).err == FI_EOVERRUN;
  EXPECT_GT(overrun, 0U);
  EXPECT_TRUE(is_quiet(pair.server.rx.get()));
}

// The peer's queue pair stops answering, and no connection message says so.
TEST_F(MsgFaults, AReceiveFromAVanishedPeerFails) {
  const BarePair pair(domain, {.wait = FI_WAIT_FD});
  check(fi_recv(pair.client.ep.get(), buffer.data(), 8, buffer.slice().desc, 0, &buffer), "fi_recv");
  ibv_qp_attr silent{.qp_state = IBV_QPS_ERR};
  ASSERT_EQ(ibv_modify_qp(newest_queue_pair, &silent, IBV_QP_STATE), 0);
  fi_cq_tagged_entry entry{};
  ASSERT_EQ(fi_cq_sread(pair.client.rx.get(), &entry, 1, nullptr, 60'000), -FI_EAVAIL);
  EXPECT_EQ(next_completion(pair.client.rx.get()).err, FI_ECANCELED);
  EXPECT_EQ(next_notice(pair.client.eq.get()).type, FI_SHUTDOWN);
  EXPECT_TRUE(is_quiet(pair.client.tx.get()));
}

TEST_F(MsgFaults, AnEndpointWithSharedReceivesHearsOfAVanishedPeer) {
  fi_rx_attr attributes = *domain.info().rx_attr;
  fid_ep* opened = nullptr;
  check(fi_srx_context(domain.get(), &attributes, &opened, nullptr), "fi_srx_context");
  const Fid<fid_ep> shared(opened);
  const BarePair pair(domain, {.shared_receive = shared.get()});
  check(fi_recv(shared.get(), buffer.data(), 8, buffer.slice().desc, 0, &buffer), "fi_recv");
  ibv_qp_attr silent{.qp_state = IBV_QPS_ERR};
  ASSERT_EQ(ibv_modify_qp(previous_queue_pair, &silent, IBV_QP_STATE), 0);
  uint32_t type = 0;
  fi_eq_cm_entry entry{};
  for (const Deadline deadline(60);
       fi_eq_sread(pair.server.eq.get(), &type, &entry, sizeof entry, 10, 0) < 0;) {
    ASSERT_TRUE(is_quiet(pair.server.rx.get()));
    ASSERT_FALSE(deadline.expired());
  }
  EXPECT_EQ(type, FI_SHUTDOWN);
}

TEST_F(MsgFaults, AProbedPeerThatIsAliveNoticesNothing) {
  const char* timeout = std::getenv("FI_FORKVERBS_PEER_TIMEOUT");
  if (timeout == nullptr || std::atoi(timeout) > 4) GTEST_SKIP() << "set FI_FORKVERBS_PEER_TIMEOUT=4";
  const Domain stock(find_info(options_for(FI_EP_MSG, FI_MSG, "verbs")));
  const Buffer source(stock, 64);
  Operation receive;
  Pair pair(domain, stock, {.wait = FI_WAIT_FD});
  pair.client().post_receive(receive, buffer.slice());
  fi_cq_data_entry entry{};
  EXPECT_EQ(fi_cq_sread(pair.client().cq(), &entry, 1, nullptr, 2500), -FI_EAGAIN);
  EXPECT_TRUE(is_quiet(pair.server().cq()));
  pair.server().send(source.slice());
  EXPECT_EQ(pair.client().await(receive), 0);
}

// Soft-RoCE's doorbell is a system call, which fails once the process has changed its credentials.
TEST_F(MsgFaults, ASendWhoseDoorbellFailsEndsTheConnectionAndCompletesOnce) {
  const BarePair pair(domain);
  if (ibv_qp_to_qp_ex(newest_queue_pair) != nullptr) GTEST_SKIP() << "this device's doorbell cannot fail";
  static decltype(ibv_context_ops::post_send) real;
  ibv_context_ops& driver = newest_queue_pair->context->ops;
  real = std::exchange(driver.post_send, [](ibv_qp* qp, ibv_send_wr* request, ibv_send_wr** refused) {
    return real(qp, request, refused) == 0 ? EACCES : EIO;
  });
  const ssize_t result = fi_send(pair.client.ep.get(), buffer.data(), 8, nullptr, 0, &buffer);
  driver.post_send = real;
  ASSERT_EQ(result, 0);
  EXPECT_EQ(next_completion(pair.client.tx.get()).err, FI_ECANCELED);
  EXPECT_TRUE(is_quiet(pair.client.tx.get()));
  EXPECT_EQ(next_notice(pair.client.eq.get()).type, FI_SHUTDOWN);
}

using MsgChild = MsgFaults;

TEST_F(MsgChild, AnEndpointThatNeverConnectedConnectsAndUsesItsReceives) {
  auto closed = std::make_unique<Buffer>(domain, 64);
  Operation lost;
  Operation kept;
  Endpoint client(domain);
  client.post_receive(lost, closed->slice());
  client.post_receive(kept, buffer.slice());
  const Listener listener(domain);
  Child([&](const Channel&) {
    closed.reset();
    check(fi_listen(listener.get()), "listening again");
    check(fi_connect(client.get(), listener.name().bytes, nullptr, 0), "fi_connect");
    const Endpoint server = start_accept(domain, *next_notice(listener.eq(), client.eq()).request);
    client.expect_event(FI_CONNECTED, "FI_CONNECTED");
    check(fi_inject(server.get(), "child", 6, 0), "fi_inject");
    client.complete(kept, "the inherited receive");
    require(std::string_view{buffer.data()} == "child", "the message went elsewhere");
    require(lost.error == FI_ECANCELED, "the receive into a closed region was not cancelled");
  }).join();
  EXPECT_EQ(client.progress(), 0U);
  EXPECT_STREQ(buffer.data(), "");
}

TEST_F(MsgChild, ARequestAndAnAttemptToConnectStayTheParents) {
  const Listener listener(domain);
  Endpoint client = start_connect(domain, listener.name());
  const Info request = next_notice(listener.eq(), client.eq()).request;
  Child([&](const Channel&) {
    require(next_notice(client.eq()).error == FI_ECONNABORTED, "the attempt did not end");
    require(fi_reject(listener.get(), request->handle, nullptr, 0) == -FI_EINVAL, "the request was rejected");
    fid_ep* taken = nullptr;
    require(fi_endpoint(domain.get(), request.get(), &taken, nullptr) == -FI_EINVAL, "the request was taken");
  }).join();
  Endpoint server = start_accept(domain, *request);
  client.expect_event(FI_CONNECTED, "FI_CONNECTED");
  exchange(client, server, 64, 1);
}

}  // namespace
}  // namespace msg_test
