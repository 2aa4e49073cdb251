// SPDX-License-Identifier: BSD-2-Clause
#include "msg/cm_data.hpp"

#include <algorithm>

namespace forkverbs::msg {
namespace {

void append(CmMessage& message, Bytes bytes) noexcept {
  for (const std::byte each : bytes) message.push_back(each);
}

}  // namespace

CmMessage encode_request(Bytes data, const SocketAddress& source, const SocketAddress& destination) noexcept {
  CmMessage message;
  if (destination.family() == AF_IB) append(message, transport::ib_request_header(source, destination));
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
