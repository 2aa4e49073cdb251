// SPDX-License-Identifier: BSD-2-Clause
#include "rdm/wire.hpp"

#include <gtest/gtest.h>
#include <rdma/fi_domain.h>

#include <random>

#include "core/mr_table.hpp"
#include "rdm/atomic_ops.hpp"
#include "rdm/handshake.hpp"

// The bytes and numbers here are those of docs/wire-protocol.md. Changing one takes a new version.
namespace forkverbs::rdm::wire {
namespace {

using Buffer = std::vector<std::byte>;

Buffer from_hex(std::string text) {
  std::erase(text, ' ');
  Buffer bytes;
  for (size_t i = 0; i < text.size(); i += 2) {
    bytes.push_back(static_cast<std::byte>(std::stoi(text.substr(i, 2), nullptr, 16)));
  }
  return bytes;
}

template <class T>
Buffer buffer_of(const T& value) {
  const auto bytes = std::as_bytes(std::span{&value, 1});
  return {bytes.begin(), bytes.end()};
}

template <class... T>
std::vector<uint64_t> numbers(T... values) {
  return {static_cast<uint64_t>(values)...};
}

TEST(Wire, GoldenNumbers) {
  EXPECT_EQ(numbers(Type::message, Type::start, Type::more, Type::announce, Type::data, Type::atomic,
                    Type::written, Type::was_read, Type::key_query, Type::credit, Type::done, Type::clear),
            numbers(1, 2, 3, 4, 5, 6, 7, 8, 9, 128, 129, 130));
  EXPECT_EQ(numbers(tagged_flag, data_flag, hold_flag, wants_rma_notices, starts_held),
            numbers(1, 2, 4, 1, 2));
  EXPECT_EQ(numbers(Verdict::success, Verdict::denied, Verdict::invalid), numbers(0, 1, 2));
  EXPECT_EQ(
      numbers(Reason::no_common_version, Reason::foreign, Reason::crossed, Reason::duplicate, Reason::busy),
      numbers(1, 2, 3, 4, 5));
  EXPECT_EQ(numbers(max_payload, max_frame, max_eager_message, max_message, max_atomic, max_ranges, window,
                    max_announced, no_id),
            numbers(8192, 8384, 65536, 1ULL << 40, 4096, 4, 64, 65536, 0xffffffff));
  EXPECT_EQ(numbers(AtomicKind::write, AtomicKind::fetch, AtomicKind::compare), numbers(0, 1, 2));
  EXPECT_EQ((AtomicCode{2, FI_MSWAP, FI_UINT128}.pack()), 0x0f1202U);
  EXPECT_EQ(core::LastingKey::make(3, 5, 0x11223344), 0x00c0'0005'1122'3344U);
}

TEST(Wire, GoldenFrames) {
  EXPECT_EQ(buffer_of(Header{Type::message, tagged_flag | data_flag, 0x0020, 0x01020304}),
            from_hex("01 03 2000 04030201"));
  Buffer prefix(max_message_prefix);
  EXPECT_EQ(encode_message_prefix(prefix.data(), tagged_flag | data_flag, 0x1122334455667788, 9), 16U);
  EXPECT_EQ(prefix, from_hex("8877665544332211 0900000000000000"));
  EXPECT_EQ(buffer_of(Details{0x0102, 0x0304, 0x0506, 0x0708, 3, Verdict::invalid, 0}),
            from_hex("0201000000000000 0403000000000000 0605000000000000 08070000 03 02 0000"));
  EXPECT_EQ(buffer_of(Range{0x0102, 0x0304, 0x0506}),
            from_hex("0201000000000000 0403000000000000 0605000000000000"));
}

TEST(Wire, GoldenHandshake) {
  const Hello hello{.flags = 1,
                    .incarnation = 0x1122334455667788,
                    .attempt = 2,
                    .slot = 3,
                    .listening_port = 0x1d2f,
                    .key_generation = 4};
  Buffer bytes = from_hex("46565242 01 01 0100 8877665544332211 0200000000000000 03000000 2f1d 0400");
  EXPECT_EQ(buffer_of(hello), bytes);
  // As InfiniBand pads it.
  bytes.resize(56);
  EXPECT_EQ(buffer_of(decode_hello(bytes).hello.value()), buffer_of(hello));
  EXPECT_EQ(buffer_of(Refusal{.reason = Reason::crossed}), from_hex("46565242 01 01 03"));
}

TEST(Wire, AHelloOfAnotherVersionIsToldFromAForeignOne) {
  const auto fault_of = [](const char* hex, size_t size) {
    Buffer bytes = from_hex(hex);
    bytes.resize(size);
    const DecodedHello decoded = decode_hello(bytes);
    return decoded.hello ? 0 : static_cast<int>(decoded.fault);
  };
  EXPECT_EQ(fault_of("46565242 03 01", 32), 0);
  // Another version's hello may have any length.
  EXPECT_EQ(fault_of("46565242 03 02", 7), static_cast<int>(Reason::no_common_version));
  EXPECT_EQ(fault_of("46565242 00 00", 56), static_cast<int>(Reason::no_common_version));
  EXPECT_EQ(fault_of("46565243 01 01", 56), static_cast<int>(Reason::foreign));
  for (size_t size = 0; size < sizeof(Hello); ++size) {
    EXPECT_EQ(fault_of("46565242 01 01", size), static_cast<int>(Reason::foreign));
  }
}

void append(Buffer& bytes, uint64_t value, size_t size) {
  for (size_t i = 0; i < size; ++i, value >>= 8U) bytes.push_back(static_cast<std::byte>(value));
}

TEST(Wire, AMessageDecodesToWhatWasEncodedOrIsTooShort) {
  std::mt19937_64 random{1};
  for (int round = 0; round < 2000; ++round) {
    const auto flags = static_cast<uint8_t>(random() % 8);
    const uint64_t tag = (flags & tagged_flag) != 0 ? random() : 0;
    const uint64_t data = (flags & data_flag) != 0 ? random() : 0;
    Buffer body(max_message_prefix);
    const size_t prefix = encode_message_prefix(body.data(), flags, tag, data);
    ASSERT_EQ(prefix, 8 * std::popcount(flags & 3U));
    body.resize(random() % 24);
    const auto message = decode_message(flags, body);
    ASSERT_EQ(message.has_value(), body.size() >= prefix);
    if (!message) continue;
    ASSERT_EQ(numbers(message->tag, message->data, message->payload.size()),
              numbers(tag, data, body.size() - prefix));
    ASSERT_EQ(message->payload.data(), body.data() + prefix);
  }
}

// A frame with details, as plain numbers that are often near a limit.
struct Plain {
  explicit Plain(std::mt19937_64& random) {
    const auto pick = [&](std::initializer_list<uint64_t> from) {
      return from.begin()[random() % from.size()];
    };
    type = pick({0, 2, 4, 5, 6, 7, 8, 9, 10, 127, 129, 130, 131});
    data = pick({0, 1, 0xfffffffe, 0xffffffff, 1ULL << 32});
    length = pick({0, 1, 8, 4096, 4097, 65536, 65537, 1ULL << 40, (1ULL << 40) + 1, UINT64_MAX});
    id = pick({0, 7, 0xfffffffe, 0xffffffff});
    verdict = pick({0, 0, 1, 2, 3});
    payload = pick({0, 0, 1, 8, 9});
    ranges.resize(pick({0, 0, 0, 1, 2, 4, 5}));
    uint64_t left = length;
    // These always add up to the length modulo 2^64, unless the last is one too long.
    for (uint64_t& range : ranges) left -= range = pick({0, 1, left / 2, left, UINT64_MAX});
    if (!ranges.empty()) ranges.back() += left + pick({0, 0, 0, 1});
  }

  Buffer encode() const {
    Buffer bytes;
    for (const uint64_t field : {uint64_t{77}, data, length}) append(bytes, field, 8);
    append(bytes, id, 4);
    append(bytes, ranges.size(), 1);
    append(bytes, verdict, 3);
    for (const uint64_t range : ranges) {
      for (const uint64_t field : {uint64_t{1}, range, uint64_t{2}}) append(bytes, field, 8);
    }
    bytes.resize(bytes.size() + payload);
    return bytes;
  }

  bool is_well_formed() const {
    unsigned __int128 total = 0;
    for (const uint64_t range : ranges) total += range;
    if (!ranges.empty() && (ranges.size() > 4 || total != length || (type != 4 && type != 6))) return false;
    if (id == 0xffffffff && type != 2 && type != 7 && type != 8) return false;
    switch (type) {
      case 2: return length <= 65536 && payload <= length;
      case 4: return length <= 1ULL << 40 && payload == 0;
      case 5: return payload != 0;
      case 6: return length <= 4096 && !ranges.empty();
      case 129: return verdict < 3;
      case 130: return length != 0 && data < 0xffffffff && payload == 0;
      default: return type >= 7 && type <= 9 && payload == 0;
    }
  }

  uint64_t type, data, length, id, verdict, payload;
  std::vector<uint64_t> ranges;
};

TEST(Wire, TheDecoderAcceptsExactlyWhatTheSpecificationAllows) {
  std::mt19937_64 random{2};
  size_t accepted = 0;
  for (int round = 0; round < 50'000; ++round) {
    const Plain plain{random};
    const Buffer bytes = plain.encode();
    const auto type = static_cast<Type>(plain.type);
    const auto body = decode_body(type, bytes);
    ASSERT_EQ(body.has_value(), plain.is_well_formed()) << "round " << round << ", type " << plain.type;
    if (!body) continue;
    ++accepted;
    ASSERT_EQ(numbers(body->details.subject, body->details.data, body->details.length, body->details.id,
                      body->payload.size()),
              numbers(77, plain.data, plain.length, plain.id, plain.payload));
    ASSERT_TRUE(std::ranges::equal(body->ranges, plain.ranges, {},
                                   [](const Range& range) { return range.length.value(); }));
    ASSERT_FALSE(decode_body(type, Bytes{bytes}.first(random() % (bytes.size() - plain.payload))));
  }
  EXPECT_GT(accepted, 2000U);
}

TEST(Wire, FramesWithoutDetails) {
  const Buffer one(1);
  EXPECT_TRUE(decode_body(Type::credit, {}));
  EXPECT_FALSE(decode_body(Type::credit, one));
  EXPECT_FALSE(decode_body(Type::more, {}));
  EXPECT_EQ(decode_body(Type::more, one).value().payload.size(), 1U);
}

}  // namespace
}  // namespace forkverbs::rdm::wire
