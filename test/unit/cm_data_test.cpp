// SPDX-License-Identifier: BSD-2-Clause
#include "msg/cm_data.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

namespace forkverbs::msg {
namespace {

std::vector<std::byte> bytes_of(std::initializer_list<int> values) {
  std::vector<std::byte> bytes;
  for (const int value : values) bytes.push_back(static_cast<std::byte>(value));
  return bytes;
}

SocketAddress infiniband_address(uint8_t gid_byte, uint16_t port) {
  sockaddr_ib address{.sib_family = AF_IB};
  std::memset(&address.sib_addr, gid_byte, sizeof address.sib_addr);
  return SocketAddress::from(&address).value().with_port(port);
}

TEST(CmData, AnAnswerIsALengthAndTheDataAndPaddingIsDropped) {
  EXPECT_TRUE(std::ranges::equal(encode_answer(bytes_of({7, 8})), bytes_of({2, 7, 8})));
  EXPECT_TRUE(std::ranges::equal(decode_answer(bytes_of({2, 7, 8, 0, 0})), bytes_of({7, 8})));
}

TEST(CmData, ARequestBetweenInfinibandAddressesStartsWithThePortAndBothGids) {
  const auto data = bytes_of({7, 8});
  const CmMessage message =
      encode_request(data, infiniband_address(0xaa, 0x1234), infiniband_address(0xbb, 1));
  auto expected = bytes_of({0, 0, 0x12, 0x34});
  expected.resize(20, std::byte{0xaa});
  expected.resize(36, std::byte{0xbb});
  for (const std::byte each : bytes_of({2, 7, 8})) expected.push_back(each);
  EXPECT_TRUE(std::ranges::equal(message, expected));
  EXPECT_TRUE(std::ranges::equal(decode_request(expected, AF_IB), data));
}

TEST(CmData, WhateverAMessageClaimsItsDataLiesWithinItAndWithinTheLimit) {
  std::mt19937 random{1};
  for (int round = 0; round < 5000; ++round) {
    std::vector<std::byte> message(random() % 200);
    std::ranges::generate(message, [&] { return static_cast<std::byte>(random()); });
    const Bytes data = decode_request(message, round % 2 == 0 ? AF_INET : AF_IB);
    ASSERT_LE(data.size(), max_cm_data);
    if (data.empty()) continue;
    ASSERT_GT(data.data(), message.data());
    ASSERT_LE(data.data() + data.size(), message.data() + message.size());
  }
}

}  // namespace
}  // namespace forkverbs::msg
