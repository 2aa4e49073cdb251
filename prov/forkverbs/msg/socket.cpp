// SPDX-License-Identifier: BSD-2-Clause
#include "msg/socket.hpp"

namespace forkverbs::msg {

Result<SharedChannel> open_channel() {
  auto channel = std::make_shared<transport::CmChannel>();
  FV_TRY(channel->open());
  return channel;
}

// The id must go before its channel.
Socket& Socket::operator=(Socket&& other) noexcept {
  id_ = std::move(other.id_);
  channel_ = std::move(other.channel_);
  return *this;
}

Result<Socket> Socket::open(int family, SharedChannel channel) {
  if (!channel) FV_TRY_ASSIGN(channel, open_channel());
  transport::CmId id;
  FV_TRY_ASSIGN(id, transport::CmId::create(*channel, nullptr, family));
  return Socket{std::move(channel), std::move(id)};
}

Result<Socket> Socket::bind(const SocketAddress& address, SharedChannel channel) {
  Socket socket;
  FV_TRY_ASSIGN(socket, open(address.family(), std::move(channel)));
  FV_TRY(socket.id_.bind(address));
  return socket;
}

Status Socket::direct_to(const SharedChannel& channel, void* owner) noexcept {
  FV_TRY(id_.move_to(*channel));
  channel_ = channel;
  id_.set_owner(owner);
  return {};
}

}  // namespace forkverbs::msg
