// SPDX-License-Identifier: BSD-2-Clause
#include "base/mappings.hpp"

#include <gtest/gtest.h>
#include <sys/mman.h>

namespace forkverbs {
namespace {

TEST(Mappings, ParsesRightsAndAPathWithSpaces) {
  const auto mapping = parse_mapping("7f00a000-7f00c000 r-xs 00001000 00:0f 42      /tmp/a b (deleted)");
  ASSERT_TRUE(mapping);
  EXPECT_EQ(mapping->start, 0x7f00a000U);
  EXPECT_EQ(mapping->end, 0x7f00c000U);
  EXPECT_EQ(mapping->protection, PROT_READ | PROT_EXEC);
  EXPECT_TRUE(mapping->shared);
  EXPECT_EQ(mapping->path, "/tmp/a b (deleted)");
}

TEST(Mappings, SkipsTheDetailLinesOfSmaps) {
  EXPECT_FALSE(parse_mapping("Anonymous:             4 kB"));
  EXPECT_FALSE(parse_mapping(""));
}

}  // namespace
}  // namespace forkverbs
