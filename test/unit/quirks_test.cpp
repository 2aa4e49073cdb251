// SPDX-License-Identifier: BSD-2-Clause
#include "verbs/quirks.hpp"

#include <gtest/gtest.h>

namespace forkverbs::verbs {
namespace {

TEST(Quirks, TheReleaseComesFromTheLibrarysFileName) {
  EXPECT_EQ(rdma_core_release_in("7f00-7f10 r--p 0 fe:00 12 /usr/lib64/libibverbs.so.1.14.44.0"), 44U);
  EXPECT_EQ(rdma_core_release_in("/opt/lib/libibverbs.so.1.16.64.1 (deleted)"), 64U);
  EXPECT_EQ(rdma_core_release_in("/opt/lib/libibverbs.so.1"), std::nullopt);
  EXPECT_EQ(rdma_core_release_in("/usr/lib64/librdmacm.so.1.3.44.0"), std::nullopt);
}

TEST(Quirks, BroadcomsEndWithTheReleasesThatMendThem) {
  const ibv_device_attr broadcom{.vendor_id = 0x14e4};
  EXPECT_TRUE(quirks_of(broadcom, std::nullopt).adds_wrongly);
  EXPECT_TRUE(quirks_of(broadcom, 46).adds_wrongly);
  EXPECT_FALSE(quirks_of(broadcom, 47).adds_wrongly);
  EXPECT_TRUE(quirks_of(broadcom, 63).crashes_on_srq_flush);
  EXPECT_FALSE(quirks_of(broadcom, 64).crashes_on_srq_flush);
  EXPECT_FALSE(quirks_of({.vendor_id = 0x02c9}, 44).crashes_on_srq_flush);
}

}  // namespace
}  // namespace forkverbs::verbs
