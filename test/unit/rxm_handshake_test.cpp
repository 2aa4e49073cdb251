// SPDX-License-Identifier: BSD-2-Clause
#include <arpa/inet.h>
#include <gtest/gtest.h>

#include <vector>

#include "protocol/rxm/handshake.hpp"

namespace forkverbs::protocol::rxm {
namespace {

std::vector<std::byte> bytes(std::initializer_list<uint8_t> values, size_t size = 0) {
  std::vector<std::byte> all;
  for (const uint8_t value : values) all.push_back(std::byte{value});
  all.resize(std::max(size, all.size()));
  return all;
}

SocketAddress address(const char* host, uint16_t port) {
  sockaddr_in socket{.sin_family = AF_INET, .sin_port = htons(port)};
  inet_pton(AF_INET, host, &socket.sin_addr);
  return SocketAddress::from(&socket).value();
}

TEST(RxmHandshake, ARequestHasTheBytesThatStockSends) {
  const Request request{.listening_port = 0x1234, .eager_limit = 16384, .index = 5, .process = 0x0a0b};
  const auto expected =
      bytes({24, 1, 2, 4, 3, 0x34, 0x12, 1, 0, 0, 0x40, 0, 0, 48, 0, 0, 0, 5, 0, 0, 0, 0xb, 0xa}, 25);
  EXPECT_TRUE(std::ranges::equal(native::wire::bytes_of(request), expected));
  EXPECT_FALSE(is_from_forkverbs(bytes({24, 1, 2, 4, 3}, 56)));
  EXPECT_TRUE(is_from_forkverbs(native::wire::bytes_of(MarkedRequest{})));
}

TEST(RxmHandshake, NeitherProtocolTakesTheOthersMessagesForItsOwn) {
  const native::wire::Hello hello{};
  EXPECT_EQ(decode_request(native::wire::bytes_of(hello)), nullptr);
  EXPECT_EQ(decode_acceptance(native::wire::bytes_of(hello)), nullptr);
  EXPECT_FALSE(decode_refusal(bytes({'F', 'V', 'R', 'B', 2, 2, 1}, 31)));
  EXPECT_FALSE(native::wire::decode_refusal(native::wire::bytes_of(MarkedRequest{})));
}

TEST(RxmHandshake, ARefusalIsFoundHoweverItIsPadded) {
  EXPECT_EQ(decode_refusal(bytes({2, 1, 2}, 148)), Reason::already);
  EXPECT_EQ(decode_refusal(bytes({2, 1, 1})), Reason::refused);
  EXPECT_EQ(decode_refusal(bytes({0, 128, 0, 128, 2, 1, 1})), Reason::refused);
  EXPECT_FALSE(decode_refusal(bytes({2, 1})));
  EXPECT_FALSE(decode_refusal(bytes({}, 148)));
}

// Both numbers are chosen so that their little-endian bytes would compare the other way.
TEST(RxmHandshake, TheHostDecidesACrossingAndThenThePort) {
  EXPECT_TRUE(outranks(address("10.0.1.0", 1), address("10.0.0.2", 9)));
  EXPECT_FALSE(outranks(address("10.0.0.2", 9), address("10.0.1.0", 1)));
  EXPECT_TRUE(outranks(address("10.0.0.2", 256), address("10.0.0.2", 255)));
  EXPECT_FALSE(outranks(address("10.0.0.2", 255), address("10.0.0.2", 256)));
}

}  // namespace
}  // namespace forkverbs::protocol::rxm
