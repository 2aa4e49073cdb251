// SPDX-License-Identifier: BSD-2-Clause

// Peers whose hosts stop answering, with no connection message to say so.
#include <dlfcn.h>
#include <infiniband/verbs.h>

#include "test/device/rdm_fixture.hpp"

namespace {

// Collects the queue pairs that become ready, while it is set.
std::vector<ibv_qp*>* ready_queue_pairs = nullptr;

}  // namespace

// Stands between the plugin and libibverbs.
extern "C" [[gnu::visibility("default")]] int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask) {
  if (ready_queue_pairs != nullptr && attr->qp_state == IBV_QPS_RTS) ready_queue_pairs->push_back(qp);
  return reinterpret_cast<decltype(&ibv_modify_qp)>(dlsym(RTLD_NEXT, "ibv_modify_qp"))(qp, attr, attr_mask);
}

namespace rdm_test {
namespace {

using SilentHosts = RdmPair;

// The first inject to the live peer is not signalled, so nothing is due to give its buffer back.
TEST_F(SilentHosts, HoldingEveryBounceBufferDoesNotStopInjectsToALivePeer) {
  if (const char* shm = std::getenv("FI_FORKVERBS_SHM"); shm == nullptr || std::string_view{shm} != "0")
    GTEST_SKIP() << "set FI_FORKVERBS_SHM=0";
  const std::vector<std::byte> payload(2000);
  const auto inject = [&](const Node& to) {
    return fi_tinject(a.ep(), payload.data(), payload.size(), a.address_of(to), 1);
  };
  flush(a, b);
  std::vector<Node*> silent(6);
  std::vector<ibv_qp*> accepting;
  for (Node*& peer : silent) {
    peer = &add();
    std::vector<ibv_qp*> both;
    ready_queue_pairs = &both;
    flush(a, *peer);
    ready_queue_pairs = nullptr;
    if (both.empty()) GTEST_SKIP() << "on iWARP the kernel makes a queue pair ready";
    accepting.push_back(both.front());
    // Traffic widens the peer's window.
    for (size_t i = 0; i < 200; ++i)
      a.post([&] { return fi_tinject(a.ep(), "", 1, a.address_of(*peer), 1); });
    flush(a, *peer);
    flush(*peer, a);
    peer->paused = true;
  }
  flush(a, b);
  ASSERT_EQ(inject(b), 0);
  for (ibv_qp* qp : accepting) {
    ibv_qp_attr failed{.qp_state = IBV_QPS_ERR};
    ASSERT_EQ(ibv_modify_qp(qp, &failed, IBV_QP_STATE), 0);
  }
  for (size_t i = 0; i < 64 * silent.size(); ++i) inject(*silent[i % silent.size()]);
  EXPECT_EQ(inject(b), 0);
  a.events.clear();
  EXPECT_NE(a.try_close(), 0);
}

}  // namespace
}  // namespace rdm_test
