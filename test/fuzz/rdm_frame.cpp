// SPDX-License-Identifier: BSD-2-Clause
// Whatever the frame decoder lets through must be as the engine, which does not check again, assumes.
#include <algorithm>
#include <array>

#include "protocol/native/wire.hpp"
#include "test/fuzz/support.hpp"

namespace {

using fuzz::insist;
using namespace forkverbs::protocol::native::wire;

void try_message(uint8_t flags, Bytes bytes) {
  const auto message = decode_message(flags, bytes);
  if (!message) return insist(bytes.size() < max_message_prefix);
  std::array<std::byte, max_message_prefix> prefix{};
  const size_t length = encode_message_prefix(prefix.data(), flags, message->tag, message->data);
  insist(fuzz::lies_within(message->payload, bytes) && length + message->payload.size() == bytes.size());
  insist(std::equal(prefix.begin(), prefix.begin() + static_cast<ptrdiff_t>(length), bytes.begin()));
}

void check_ranges(Type type, const Body& body) {
  insist(body.ranges.size() <= max_ranges);
  if (body.ranges.empty()) return insist(type != Type::atomic);
  uint64_t total = 0;
  for (const Range& range : body.ranges)
    insist(!__builtin_add_overflow(total, uint64_t{range.length}, &total));
  insist(total == body.details.length && (type == Type::announce || type == Type::atomic));
}

void try_body(Type type, Bytes bytes) {
  const auto body = decode_body(type, bytes);
  if (!body) return;
  insist(fuzz::lies_within(body->payload, bytes) && fuzz::lies_within(std::as_bytes(body->ranges), bytes));
  check_ranges(type, *body);
  const Details& details = body->details;
  switch (type) {
    case Type::start:
      return insist(details.length <= max_eager_message && body->payload.size() <= details.length);
    case Type::announce: return insist(details.id != no_id && details.length <= max_message);
    case Type::atomic: return insist(details.id != no_id && details.length <= max_atomic);
    case Type::more:
    case Type::data: return insist(!body->payload.empty());
    case Type::done: return insist(details.verdict <= Verdict::invalid);
    case Type::clear: return insist(details.length != 0 && details.data < no_id);
    case Type::credit: return insist(bytes.empty());
    default: return insist(type == Type::written || type == Type::was_read || type == Type::key_query);
  }
}

}  // namespace

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size < sizeof(Header)) return 0;
  const Bytes frame = std::as_bytes(std::span{data, size});
  const auto header = load<Header>(frame.data());
  const Bytes body = frame.subspan(sizeof header);
  header.type == Type::message ? try_message(header.flags, body) : try_body(header.type, body);
  return 0;
}
