// SPDX-License-Identifier: BSD-2-Clause
#include "msg/cm_data.hpp"

#include <algorithm>

namespace forkverbs::msg {
namespace {

void append(CmMessage& message, Bytes bytes) noexcept {
  for (const std::byte each : bytes) message.push_back(each);
}

void append_gid(CmMessage& message, const SocketAddress& address) noexcept {
  append(message,
         std::as_bytes(std::span{&address, 1}).subspan(offsetof(sockaddr_ib, sib_addr), sizeof(ib_addr)));
}

}  // namespace

CmMessage encode_request(Bytes data, const SocketAddress& source, const SocketAddress& destination) noexcept {
  CmMessage message;
  if (destination.family() == AF_IB) {
    // Two versions, left at zero so that the kernel asks for no IP interface, and the port.
    const std::array<uint8_t, 4> start{0, 0, static_cast<uint8_t>(source.port() >> 8),
                                       static_cast<uint8_t>(source.port())};
    append(message, std::as_bytes(std::span{start}));
    append_gid(message, source);
    append_gid(message, destination);
  }
  message.push_back(static_cast<std::byte>(data.size()));
  append(message, data);
  return message;
}

CmMessage encode_answer(Bytes data) noexcept {
  return encode_request(data, {}, {});
}

Bytes decode_request(Bytes message, int family) noexcept {
  return decode_answer(message.subspan(family == AF_IB ? std::min(ib_header_size, message.size()) : 0));
}

Bytes decode_answer(Bytes message) noexcept {
  if (message.empty()) return {};
  return message.subspan(1, std::min({static_cast<size_t>(message[0]), message.size() - 1, max_cm_data}));
}

}  // namespace forkverbs::msg
