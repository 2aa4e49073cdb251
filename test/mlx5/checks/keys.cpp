// SPDX-License-Identifier: BSD-2-Clause
// Regions, windows, and what happens to their pages.
#include <sys/mman.h>

#include "fabtests/common/process.hpp"
#include "test/mlx5/checks/rig.hpp"

namespace connectx_checks {
namespace {

using fabtests::fill_pattern;
using fabtests::has_pattern;

class Keys : public Connected {
 protected:
  ibv_wc_status read(size_t offset, uint32_t length, uint32_t key) const {
    return a.run(rdma(IBV_WR_RDMA_READ, b.address(offset), key), a.bytes(0, length));
  }

  Owned<ibv_mr> register_again(ibv_pd* pd, unsigned rights) const {
    return own(ibv_reg_mr_iova2(pd, b.memory.data(), page, b.address(), rights), ibv_dereg_mr);
  }
};

TEST_F(Keys, BoundsAreChecked) {
  EXPECT_EQ(read(4 * page - 8, 8, b.mr->rkey), IBV_WC_SUCCESS);
  EXPECT_EQ(read(4 * page - 8, 9, b.mr->rkey), IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(b.next_event(), IBV_EVENT_QP_ACCESS_ERR);
}

TEST_F(Keys, RightsAreChecked) {
  const auto region = register_again(b.pd.get(), IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
  EXPECT_EQ(read(0, 8, region->rkey), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Keys, TheDomainIsChecked) {
  const auto other = own(ibv_alloc_pd(b.context.get()), ibv_dealloc_pd);
  EXPECT_EQ(read(0, 8, register_again(other.get(), all_rights)->rkey), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Keys, AnOldKeyDoesNotFitTheNextRegion) {
  const uint32_t old = register_again(b.pd.get(), all_rights)->rkey;
  const auto region = register_again(b.pd.get(), all_rights);
  EXPECT_EQ(read(0, 8, old), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Keys, ALocalKeyIsChecked) {
  EXPECT_EQ(a.run(request(IBV_WR_SEND), a.bytes(4 * page, 1)), IBV_WC_LOC_PROT_ERR);
}

TEST_F(Keys, AReceiveNeedsTheRightToWrite) {
  const auto region = register_again(b.pd.get(), 0);
  b.post_receive({b.address(), page, region->lkey});
  EXPECT_EQ(a.run(request(IBV_WR_SEND), a.bytes(0, page)), IBV_WC_REM_OP_ERR);
  EXPECT_EQ(b.next().status, IBV_WC_LOC_PROT_ERR);
}

TEST_F(Keys, ARegionKeepsItsPagesWhenOthersAreMappedThere) {
  if (traced("unpinned pid=" + std::to_string(getpid()) + " ") != 0)
    GTEST_SKIP() << "this host cannot pin pages";
  fill_pattern(b.memory.slice(), 1);
  const int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
  ASSERT_NE(mmap(b.memory.data(), b.memory.size(), PROT_READ | PROT_WRITE, flags, -1, 0), MAP_FAILED);
  fill_pattern(b.memory.slice(), 2);
  EXPECT_EQ(read(0, 4 * page, b.mr->rkey), IBV_WC_SUCCESS);
  EXPECT_TRUE(has_pattern(a.memory.slice(), 1));
}

TEST_F(Keys, AChildCannotRegisterAHole) {
  const fabtests::Mapping withheld{page};
  ASSERT_EQ(madvise(withheld.data(), page, MADV_DONTFORK), 0);
  fabtests::Child([&](const fabtests::Channel&) {
    fabtests::require(ibv_reg_mr(b.pd.get(), withheld.data(), page, 0) == nullptr && errno == EFAULT,
                      "a hole was registered");
  }).join();
}

TEST_F(Keys, ReadOnlyMemoryCanOnlyBeRead) {
  fabtests::Child([&](const fabtests::Channel&) {
    fabtests::check_errno(mprotect(b.memory.data(), page, PROT_READ), "mprotect");
    register_again(b.pd.get(), IBV_ACCESS_REMOTE_READ);
    fabtests::require(ibv_reg_mr(b.pd.get(), b.memory.data(), page, int{IBV_ACCESS_LOCAL_WRITE}) == nullptr,
                      "read-only memory was registered for writing");
  }).join();
}

TEST_F(Keys, AChildCanDestroyItsParentsRegion) {
  fabtests::Child([&](const fabtests::Channel&) { b.mr.reset(); }).join();
  EXPECT_EQ(read(0, 8, b.mr->rkey), IBV_WC_REM_ACCESS_ERR);
}

class Windows : public Keys {
 protected:
  // Lends the second page, for reading.
  ibv_wc_status bind(ibv_mr* region) {
    ibv_send_wr binding = request(IBV_WR_BIND_MW);
    key = ibv_inc_rkey(key);
    binding.bind_mw = {window.get(), key, {region, b.address(page), page, IBV_ACCESS_REMOTE_READ}};
    return b.run(binding);
  }

  ibv_send_wr invalidation(ibv_wr_opcode opcode) const {
    ibv_send_wr built = request(opcode);
    built.invalidate_rkey = key;
    return built;
  }

  void SetUp() override {
    ASSERT_EQ(bind(b.mr.get()), IBV_WC_SUCCESS);
    fill_pattern(b.memory.slice().part(page, page), 1);
    ASSERT_EQ(read(page, page, key), IBV_WC_SUCCESS);
    ASSERT_TRUE(has_pattern(a.memory.slice().part(0, page), 1));
  }

  Owned<ibv_mw> window = own(ibv_alloc_mw(b.pd.get(), IBV_MW_TYPE_2), ibv_dealloc_mw);
  uint32_t key = window->rkey;
};

TEST_F(Windows, TheirBoundsAreChecked) {
  EXPECT_EQ(read(page - 1, 8, key), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Windows, TheirRightsAreChecked) {
  EXPECT_EQ(a.run(rdma(IBV_WR_RDMA_WRITE, b.address(page), key), a.bytes(0, 8)), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Windows, TheyServeOneConnection) {
  const auto first = std::exchange(b.qp, b.create_qp({}));
  a.qp = a.create_qp({});
  a.connect(b.qp->qp_num);
  b.connect(a.qp->qp_num);
  EXPECT_EQ(read(page, 8, key), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Windows, OneThatIsBoundCannotBeBoundAgain) {
  EXPECT_EQ(bind(b.mr.get()), IBV_WC_MW_BIND_ERR);
}

TEST_F(Windows, ALocalInvalidationEndsTheKey) {
  const uint32_t old = key;
  EXPECT_EQ(b.run(invalidation(IBV_WR_LOCAL_INV)), IBV_WC_SUCCESS);
  EXPECT_EQ(bind(b.mr.get()), IBV_WC_SUCCESS);
  EXPECT_EQ(read(page, 8, key), IBV_WC_SUCCESS);
  EXPECT_EQ(read(page, 8, old), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Windows, ASendCanEndTheKey) {
  b.post_receive(b.bytes(0, 1));
  EXPECT_EQ(a.run(invalidation(IBV_WR_SEND_WITH_INV)), IBV_WC_SUCCESS);
  const ibv_wc arrival = b.next();
  EXPECT_NE(arrival.wc_flags & IBV_WC_WITH_INV, 0U);
  EXPECT_EQ(arrival.invalidated_rkey, key);
  EXPECT_EQ(read(page, 8, key), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Windows, AnUnfencedSendEndsTheKeyUnderARead) {
  inject("read-delay 300");
  b.post_receive(b.bytes(0, 1));
  a.post(rdma(IBV_WR_RDMA_READ, b.address(page), key), a.bytes(0, page));
  a.post(invalidation(IBV_WR_SEND_WITH_INV));
  EXPECT_EQ(a.next().status, IBV_WC_REM_ACCESS_ERR);
  inject("read-delay 1");
}

TEST_F(Windows, TheRegionMustAllowThem) {
  EXPECT_EQ(b.run(invalidation(IBV_WR_LOCAL_INV)), IBV_WC_SUCCESS);
  const auto plain =
      own(ibv_reg_mr(b.pd.get(), b.memory.data(), 4 * page, int{IBV_ACCESS_LOCAL_WRITE}), ibv_dereg_mr);
  EXPECT_EQ(bind(plain.get()), IBV_WC_MW_BIND_ERR);
}

}  // namespace
}  // namespace connectx_checks
