// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "rdm/link.hpp"

namespace forkverbs::rdm {

class Engine;

// Listens, connects and accepts, until a link is established or its peer is given up.
class Connector {
 public:
  explicit Connector(Engine& engine) noexcept : engine_{engine} {}

  Status open() noexcept;
  int fd() const noexcept { return channel_.fd(); }

  // Keeps the old address if it fails.
  Status bind(const SocketAddress& address) noexcept;
  Status listen() noexcept;
  const SocketAddress& address() const noexcept { return address_; }

  // The longest read or write that the port takes.
  size_t longest_transfer() const noexcept { return longest_transfer_; }

  // Starts a link, unless the peer has one or waits for its next try. A failure reaches its requests.
  void connect(Peer& peer) noexcept;

  void handle_events() noexcept;

  // For a link that is not established yet.
  void tick(Link& link) noexcept;

  // Tries failed peers again. True while any still wait.
  bool retry() noexcept;

  void forget_retries() noexcept;

 private:
  // Whether trying again could help.
  enum class Prospect { hopeless, worth_retrying };

  void handle_listener_event(transport::CmEvent& event) noexcept;
  void handle_request(transport::CmEvent& event) noexcept;
  Status accept(transport::CmEvent& event, const wire::Hello& hello, PeerRef peer,
                wire::Decision decision) noexcept;
  void handle_link_event(Link& link, const transport::CmEvent& event) noexcept;
  void handle_rejection(Link& link, const transport::CmEvent& event) noexcept;
  Status ask(Link& link) noexcept;
  Status finish_asking(Link& link, const transport::CmEvent& event) noexcept;
  Status prepare_queue_pair(Link& link) noexcept;
  Status start_resolving(transport::CmId& id, Link::EventOwner& owner, const SocketAddress& to) noexcept;
  void handle_probe_event(Link& link, const transport::CmEvent& event) noexcept;

  void give_up(Link& link, int error, Prospect prospect) noexcept;
  void note_failure(Peer& peer, int error, Prospect prospect) noexcept;
  wire::Hello hello_for(Link& link) const noexcept;

  Engine& engine_;
  transport::CmChannel channel_;
  transport::CmId listener_;
  bool is_listening_ = false;
  SocketAddress address_;
  uint64_t incarnation_ = 0;
  uint64_t attempts_ = 0;
  size_t longest_transfer_ = 0;
  // Each holds a reference.
  List<Peer> retrying_;
};

}  // namespace forkverbs::rdm
