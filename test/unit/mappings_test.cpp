// SPDX-License-Identifier: BSD-2-Clause
#include "base/mappings.hpp"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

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

TEST(Mappings, AccessIsJudgedAcrossNeighboursAndHoles) {
  const auto page = static_cast<size_t>(getpagesize());
  auto* start = static_cast<char*>(mmap(nullptr, 4 * page, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  ASSERT_EQ(mprotect(start, page, PROT_READ | PROT_WRITE) | munmap(start + 2 * page, page), 0);
  EXPECT_TRUE(is_accessible(start + 1, 2 * page - 1, PROT_READ));
  EXPECT_FALSE(is_accessible(start + 1, 2 * page, PROT_READ));
  EXPECT_TRUE(is_accessible(start, page, PROT_WRITE));
  EXPECT_FALSE(is_accessible(start, page + 1, PROT_WRITE));
  EXPECT_FALSE(is_accessible(start + 3 * page, SIZE_MAX, PROT_READ));
  munmap(start, 4 * page);
}

}  // namespace
}  // namespace forkverbs
