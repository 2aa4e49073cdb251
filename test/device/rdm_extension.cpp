// SPDX-License-Identifier: BSD-2-Clause
// What rdma/fi_ext_forkverbs.h promises.
#include <gtest/gtest.h>
#include <rdma/fi_ext_forkverbs.h>

#include <cstring>

#include "fabtests/common/connection.hpp"
#include "fabtests/common/process.hpp"
#include "test/device/memory_support.hpp"

namespace rdm_test {
namespace {

using namespace fabtests;

class Extension : public testing::Test {
 protected:
  Extension() {
    check(fi_open_ops(&domain.get()->fid, FI_FORKVERBS_OPS, 0, reinterpret_cast<void**>(&ops), nullptr),
          "fi_open_ops");
  }

  static Options options() {
    const char* address = std::getenv("FORKVERBS_TEST_ADDRESS");
    return {.provider = "forkverbs",
            .type = FI_EP_RDM,
            .source = address != nullptr ? address : "",
            .caps = FI_MSG | FI_RMA};
  }

  fi_forkverbs_status status() const {
    fi_forkverbs_status now{.size = sizeof now};
    check(ops->query(&now), "query");
    return now;
  }

  Domain domain{options()};
  fi_forkverbs_ops* ops = nullptr;
};

TEST_F(Extension, OlderAndNewerCallersGetOnlyWhatTheyHaveRoomFor) {
  struct {
    fi_forkverbs_status known;
    uint64_t later;
  } caller{};
  constexpr uint64_t untouched = ~uint64_t{0};
  std::memset(&caller, 0xff, sizeof caller);
  caller.known.size = offsetof(fi_forkverbs_status, pinned_bytes);
  ASSERT_EQ(ops->query(&caller.known), 0);
  EXPECT_EQ(caller.known.size, offsetof(fi_forkverbs_status, pinned_bytes));
  EXPECT_EQ(caller.known.epoch, status().epoch);
  EXPECT_EQ(caller.known.pinned_bytes, untouched);

  caller.known.size = sizeof caller;
  ASSERT_EQ(ops->query(&caller.known), 0);
  EXPECT_EQ(caller.known.size, sizeof caller.known);
  EXPECT_EQ(caller.later, untouched);
}

TEST_F(Extension, BadArgumentsAreRefused) {
  fi_forkverbs_status unsized{};
  EXPECT_EQ(ops->query(&unsized), -FI_EINVAL);
  EXPECT_EQ(ops->query(nullptr), -FI_EINVAL);
  EXPECT_EQ(ops->revive(nullptr), -FI_EINVAL);
  void* other = nullptr;
  EXPECT_EQ(fi_open_ops(&domain.fabric()->fid, "other", 0, &other, nullptr), -FI_ENOSYS);
  EXPECT_EQ(fi_open_ops(&domain.fabric()->fid, FI_FORKVERBS_OPS, 1, &other, nullptr), -FI_EBADFLAGS);
}

TEST_F(Extension, CountsPinnedBytesAndCacheHits) {
  constexpr size_t size = 1 << 20;
  const Mapping memory(size);
  const fi_forkverbs_status before = status();
  Region remote(domain, memory.data(), size, any_access);
  EXPECT_EQ(status().pinned_bytes, before.pinned_bytes + size);
  remote.close();
  EXPECT_EQ(status().pinned_bytes, before.pinned_bytes);

  if (std::getenv("CONNECTX") != nullptr)
    GTEST_SKIP() << "the model runs on any kernel, and few allow a cache";
  for (int i = 0; i < 3; ++i) Region(domain, memory.data(), size, FI_SEND | FI_RECV).close();
  const uint64_t hits = memory_tests::kernel_allows_cache() ? 2 : 0;
  EXPECT_EQ(status().cache_misses, before.cache_misses + 3 - hits);
  EXPECT_EQ(status().cache_hits, before.cache_hits + hits);
}

TEST_F(Extension, AChildRevivesWhenItChooses) {
  const Endpoint endpoint(domain);
  const fi_forkverbs_status parent = status();
  Child([&](const Channel&) {
    require(status().epoch == parent.epoch + 1, "the epoch is not the next");
    require(status().revivals == parent.revivals && status().pinned_bytes == 0, "asking revived the domain");
    for (int i = 0; i < 2; ++i) check(ops->revive(domain.get()), "revive");
    require(status().revivals == parent.revivals + 1 && status().pinned_bytes != 0,
            "it was not revived once");
  }).join();
  EXPECT_EQ(ops->revive(domain.get()), 0);
  EXPECT_EQ(status().revivals, parent.revivals);
}

}  // namespace
}  // namespace rdm_test
