// SPDX-License-Identifier: BSD-2-Clause
#include "rdm/wire.hpp"

namespace forkverbs::rdm::wire {
namespace {

bool ranges_add_up(const Body& body) noexcept {
  uint64_t left = body.details.length;
  for (const Range& range : body.ranges) {
    if (range.length > left) return false;
    left -= range.length;
  }
  return left == 0;
}

bool is_well_formed(Type type, const Body& body) noexcept {
  const uint64_t length = body.details.length;
  const bool has_id = body.details.id != no_id;
  if (!body.ranges.empty() && ((type != Type::announce && type != Type::atomic) || !ranges_add_up(body))) {
    return false;
  }
  switch (type) {
    case Type::start: return length <= max_eager_message && body.payload.size() <= length;
    case Type::announce: return has_id && length <= max_message && body.payload.empty();
    case Type::atomic: return has_id && length <= max_atomic && !body.ranges.empty();
    case Type::data: return has_id && !body.payload.empty();
    case Type::done: return has_id && body.details.verdict <= Verdict::invalid;
    case Type::clear: return has_id && length != 0 && body.details.data < no_id && body.payload.empty();
    case Type::key_query: return has_id && body.payload.empty();
    case Type::written:
    case Type::was_read: return body.payload.empty();
    default: return false;
  }
}

}  // namespace

std::optional<Body> decode_body(Type type, Bytes body) noexcept {
  if (type == Type::credit) return body.empty() ? std::optional{Body{}} : std::nullopt;
  if (type == Type::more) return body.empty() ? std::nullopt : std::optional{Body{.payload = body}};

  if (body.size() < sizeof(Details)) return std::nullopt;
  const auto details = load<Details>(body.data());
  body = body.subspan(sizeof details);
  const size_t range_bytes = details.range_count * sizeof(Range);
  if (details.range_count > max_ranges || body.size() < range_bytes) return std::nullopt;

  static_assert(alignof(Range) == 1);
  const Body decoded{.details = details,
                     .ranges = {reinterpret_cast<const Range*>(body.data()), details.range_count},
                     .payload = body.subspan(range_bytes)};
  return is_well_formed(type, decoded) ? std::optional{decoded} : std::nullopt;
}

}  // namespace forkverbs::rdm::wire
