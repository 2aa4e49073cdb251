// SPDX-License-Identifier: BSD-2-Clause
#include "protocol/rxm/handshake.hpp"

namespace forkverbs::protocol::rxm {
namespace {

template <class Message>
const Message* decode(Bytes data) noexcept {
  const auto* message = native::wire::take<Message>(data);
  return message != nullptr && message->length == Message{}.length ? message : nullptr;
}

}  // namespace

const Request* decode_request(Bytes data) noexcept {
  return decode<Request>(data);
}

const Acceptance* decode_acceptance(Bytes data) noexcept {
  return decode<Acceptance>(data);
}

// InfiniBand pads a refusal at its end. iWARP does not pad it, but siw leaves bytes of its own in front.
std::optional<Reason> decode_refusal(Bytes data) noexcept {
  const bool is_padded = data.size() >= sizeof(transport::Greeting::bytes);
  const auto* refusal = decode<Refusal>(is_padded ? data : data.last(std::min(data.size(), sizeof(Refusal))));
  return refusal != nullptr && refusal->version == Refusal{}.version ? std::optional{refusal->reason}
                                                                     : std::nullopt;
}

bool is_from_forkverbs(Bytes request) noexcept {
  const auto* marked = native::wire::take<MarkedRequest>(request);
  return marked != nullptr && marked->mark == native::wire::magic;
}

bool has_known_versions(const Request& request) noexcept {
  const Request ours{};
  return request.version == ours.version && request.byte_order == ours.byte_order &&
         request.packet_version == ours.packet_version && request.request_version == ours.request_version;
}

bool outranks(const SocketAddress& one, const SocketAddress& other) noexcept {
  return std::ranges::equal(one.host(), other.host())
             ? one.port() > other.port()
             : std::ranges::lexicographical_compare(other.host(), one.host());
}

}  // namespace forkverbs::protocol::rxm
