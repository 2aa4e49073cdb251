// SPDX-License-Identifier: BSD-2-Clause
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <deque>
#include <random>
#include <set>

#include "base/iov.hpp"
#include "base/mappings.hpp"
#include "base/result.hpp"
#include "base/ring.hpp"
#include "base/slab.hpp"
#include "base/socket_address.hpp"

namespace forkverbs {
namespace {

TEST(Ring, AgreesWithADequeAsItWrapsAndGrows) {
  std::mt19937 random{1};
  Ring<int> ring;
  std::deque<int> model;
  for (int value = 0; value < 5000; ++value) {
    if (model.empty() || random() % 5 < 3) {
      ASSERT_TRUE(ring.reserve(1));
      ring.push() = value;
      model.push_back(value);
    } else {
      ASSERT_EQ(ring.front(), model.front());
      ring.pop();
      model.pop_front();
    }
    ASSERT_EQ(ring.size(), model.size());
  }
  for (size_t i = 0; i < model.size(); ++i) ASSERT_EQ(ring[i], model[i]);
}

TEST(Ring, RefusesAnImpossibleSizeAndKeepsItsValues) {
  Ring<int> ring;
  ASSERT_TRUE(ring.reserve(1));
  ring.push() = 7;
  EXPECT_FALSE(ring.reserve(SIZE_MAX / 2));
  EXPECT_FALSE(ring.reserve(SIZE_MAX));
  EXPECT_EQ(ring.front(), 7);
}

TEST(Slab, ReusesWhatWasDestroyedAndInitialisesItAgain) {
  struct Item {
    long value = 5;
  };
  Slab<Item, 4> slab;
  std::set<Item*> items;
  for (int i = 0; i < 12; ++i) items.insert(slab.create());
  ASSERT_EQ(items.size(), 12U);
  for (Item* item : items) slab.destroy(item);
  for (int i = 0; i < 12; ++i) {
    Item* item = slab.create();
    EXPECT_EQ(items.erase(item), 1U);
    EXPECT_EQ(item->value, 5);
  }
}

TEST(Iov, CopiesAcrossPiecesFromAnOffset) {
  std::string text = "abcdefgh";
  const std::array list{make_iov(text.data(), 3), make_iov(nullptr, 0), make_iov(&text[4], 4)};
  std::string gathered(4, ' ');
  gather(reinterpret_cast<std::byte*>(gathered.data()), list, 2, 4);
  EXPECT_EQ(gathered, "cefg");
  scatter(list, 1, reinterpret_cast<const std::byte*>("123456789"), 9);
  EXPECT_EQ(text, "a12d3456");
}

TEST(Iov, ALengthThatOverflowsSaturates) {
  EXPECT_EQ(total_length(std::array{make_iov(nullptr, SIZE_MAX), make_iov(nullptr, 2)}), SIZE_MAX);
}

TEST(ProcLines, CutsALongLineShortAndGoesOn) {
  const int file = memfd_create("lines", 0);
  const std::string content = "first\n" + std::string(10'000, 'x') + "\n\nlast\n";
  ASSERT_EQ(write(file, content.data(), content.size()), static_cast<ssize_t>(content.size()));
  ProcLines lines{("/proc/self/fd/" + std::to_string(file)).c_str()};
  close(file);
  EXPECT_EQ(lines.next(), "first");
  EXPECT_TRUE(lines.next().value_or("").starts_with("xxxx"));
  EXPECT_EQ(lines.next(), "");
  EXPECT_EQ(lines.next(), "last");
  EXPECT_FALSE(lines.next());
}

TEST(SocketAddress, IgnoresPaddingAndRefusesAShortBuffer) {
  sockaddr_in raw{AF_INET, htons(7471), {htonl(0xc0000201)}, {1, 2, 3}};
  const auto padded = SocketAddress::from(&raw, sizeof raw);
  raw.sin_zero[0] = 0;
  ASSERT_TRUE(padded);
  EXPECT_TRUE(padded == SocketAddress::from(&raw));
  EXPECT_STREQ(padded->with_port(80).text().data(), "fi_sockaddr_in://192.0.2.1:80");
  EXPECT_FALSE(SocketAddress::from(&raw, sizeof raw - 1));
  size_t room = 4;
  EXPECT_EQ(padded->copy_to(&raw, &room), -FI_ETOOSMALL);
  EXPECT_EQ(room, sizeof raw);
}

}  // namespace
}  // namespace forkverbs
