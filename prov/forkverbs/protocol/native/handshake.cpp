// SPDX-License-Identifier: BSD-2-Clause
#include "protocol/native/handshake.hpp"

namespace forkverbs::protocol::native::wire {

DecodedHello decode_hello(Bytes data) noexcept {
  // The mark and the versions open every hello, whatever follows them in another version.
  const auto opening = decode_refusal(data);
  if (!opening) return {std::nullopt, Reason::foreign};
  if (opening->oldest_version > version || opening->newest_version < version)
    return {std::nullopt, Reason::no_common_version};
  const auto* hello = take<Hello>(data);
  if (hello == nullptr || hello->credits < min_window || hello->frame_size < min_frame)
    return {std::nullopt, Reason::foreign};
  return {*hello, {}};
}

std::optional<Refusal> decode_refusal(Bytes data) noexcept {
  const auto* refusal = take<Refusal>(data);
  return refusal != nullptr && refusal->mark == magic ? std::optional{*refusal} : std::nullopt;
}

Decision decide(uint64_t own_incarnation, const Standing& standing, const Hello& request) noexcept {
  if (request.incarnation == own_incarnation) return Decision::accept_self;
  switch (standing.state) {
    case Standing::State::asking:
      return request.incarnation > own_incarnation ? Decision::accept : Decision::crossed;
    case Standing::State::joined:
      return request.incarnation == standing.incarnation && request.attempt <= standing.attempt
                 ? Decision::duplicate
                 : Decision::replace;
    default: return Decision::accept;
  }
}

}  // namespace forkverbs::protocol::native::wire
