// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <bit>
#include <boost/endian/arithmetic.hpp>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>

// The frames that two RDM endpoints exchange. docs/wire-protocol.md is the specification.
namespace forkverbs::rdm::wire {

using Bytes = std::span<const std::byte>;
using U16 = boost::endian::little_uint16_t;
using U32 = boost::endian::little_uint32_t;
using U64 = boost::endian::little_uint64_t;

inline constexpr size_t max_payload = 8192;
inline constexpr size_t max_frame = max_payload + 192;
// The longest message that is sent before a receive has matched it.
inline constexpr size_t max_eager_message = 65536;
inline constexpr size_t max_message = size_t{1} << 40;
inline constexpr size_t max_atomic = max_payload / 2;
inline constexpr size_t max_ranges = 4;
// Requests that may be on their way before credits come back.
inline constexpr uint16_t window = 64;
// Announced messages that may wait on one link for their receives.
inline constexpr size_t max_announced = 65536;
// In place of an id: no reply is wanted.
inline constexpr uint32_t no_id = UINT32_MAX;

enum class Type : uint8_t {
  // Requests, which cost a credit each.
  message = 1,  // a whole message
  start,        // the first segment of an eager message
  more,         // its next segment
  announce,     // a message whose data waits at the sender
  data,         // a segment of an announced message that was cleared
  atomic,
  written,    // RMA wrote to your memory
  was_read,   // RMA read your memory
  key_query,  // what is the NIC's key for this inherited region?
  // Replies, which are free, so that answering never waits for the asker.
  credit = 128,
  done,
  clear,  // send this announced message in data frames
};

constexpr bool is_request(Type type) noexcept {
  return type < Type::credit;
}

inline constexpr uint8_t tagged_flag = 1;
inline constexpr uint8_t data_flag = 2;
// The sender of this frame is short of room: announce every message to it.
inline constexpr uint8_t hold_flag = 4;
inline constexpr uint8_t known_flags = tagged_flag | data_flag | hold_flag;

// In an announcement's options: its one range is a memory window, which the done frame should invalidate.
inline constexpr uint16_t invalidate_option = 1;

// How a request ended, in a done frame.
enum class Verdict : uint8_t { success, denied, invalid };

struct Header {
  Type type;
  uint8_t flags;
  U16 credits;
  // The receiver's number for the link.
  U32 slot;
};

// As one word, which is quicker to make than four fields.
inline Header make_header(Type type, uint8_t flags, uint16_t credits, uint32_t slot) noexcept {
  return std::bit_cast<Header>(U64{static_cast<uint8_t>(type) | uint64_t{flags} << 8U |
                                   uint64_t{credits} << 16U | uint64_t{slot} << 32U});
}

// Follows the header in every frame but message, more and credit.
struct Details {
  U64 subject;  // a tag, a key, or an atomic's form, operation and datatype
  U64 data;     // remote CQ data, or a reply's value
  U64 length;
  U32 id;
  uint8_t range_count;
  Verdict verdict;
  U16 options;
};

struct Range {
  U64 address;
  U64 length;
  U64 key;
};

static_assert(sizeof(Header) == 8 && sizeof(Details) == 32 && sizeof(Range) == 24);
static_assert(sizeof(Header) + sizeof(Details) + max_ranges * sizeof(Range) + max_payload <= max_frame);

template <class T>
T load(const std::byte* from) noexcept {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// What follows the header of a message frame: a tag and CQ data if the flags say so, then the payload.
struct Message {
  uint64_t tag;
  uint64_t data;
  Bytes payload;
};

inline constexpr size_t max_message_prefix = 2 * sizeof(U64);

constexpr size_t message_prefix_length(uint8_t flags) noexcept {
  return ((flags & tagged_flag) != 0 ? sizeof(U64) : 0) + ((flags & data_flag) != 0 ? sizeof(U64) : 0);
}

// Writes the tag and data, and returns their length.
inline size_t encode_message_prefix(std::byte* to, uint8_t flags, U64 tag, U64 data) noexcept {
  size_t length = 0;
  if ((flags & tagged_flag) != 0) {
    std::memcpy(to, &tag, sizeof tag);
    length += sizeof tag;
  }
  if ((flags & data_flag) != 0) {
    std::memcpy(to + length, &data, sizeof data);
    length += sizeof data;
  }
  return length;
}

inline std::optional<Message> decode_message(uint8_t flags, Bytes body) noexcept {
  Message message{0, 0, body};
  const auto take = [&](uint64_t& field) {
    if (message.payload.size() < sizeof(U64)) return false;
    field = load<U64>(message.payload.data());
    message.payload = message.payload.subspan(sizeof(U64));
    return true;
  };
  if ((flags & tagged_flag) != 0 && !take(message.tag)) return std::nullopt;
  if ((flags & data_flag) != 0 && !take(message.data)) return std::nullopt;
  return message;
}

// What follows the header of any other frame.
struct Body {
  Details details;
  std::span<const Range> ranges;
  Bytes payload;
};

// Nothing unless the body is well formed for its type. Whether it is expected is for the caller to judge.
std::optional<Body> decode_body(Type type, Bytes body) noexcept;

struct AtomicCode {
  uint8_t form;
  uint8_t op;
  uint8_t datatype;

  constexpr uint64_t pack() const noexcept { return form | op << 8U | datatype << 16U; }
  static constexpr AtomicCode unpack(uint64_t subject) noexcept {
    return {static_cast<uint8_t>(subject), static_cast<uint8_t>(subject >> 8U),
            static_cast<uint8_t>(subject >> 16U)};
  }
};

}  // namespace forkverbs::rdm::wire
