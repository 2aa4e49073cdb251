// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "test/faults/raw_peer.hpp"

// What the tests of bad peers aim at.
namespace faults {

inline constexpr size_t page = 4096;
inline constexpr uint64_t untouched = 7;
inline constexpr size_t max_eager_message = 65536;

inline Bytes filler(size_t length) {
  return Bytes(length, std::byte{'x'});
}

inline uint16_t port_of(const Address& address) {
  sockaddr_in socket{};
  std::memcpy(&socket, address.bytes, sizeof socket);
  return ntohs(socket.sin_port);
}

// The endpoint under test, with a sound peer and some memory.
struct Target {
  explicit Target(fi_ep_type type) : domain(options_for(type)) {
    fill_pattern(local.slice(), untouched);
    fill_pattern(exposed_pages.slice(), untouched);
    exchange(pair.client(), pair.server(), 1, 0);
  }

  Endpoint& endpoint() { return pair.server(); }
  std::function<void()> progress() {
    return [this] { endpoint().progress(); };
  }
  void require_unharmed() {
    check_pattern(local.slice(), untouched, "memory without remote access");
    check_pattern(exposed_pages.slice(), untouched, "the exposed region and the page after it");
    exchange(pair.server(), pair.client(), 20000, 1);
  }

  Domain domain;
  Buffer local{domain, page};
  Mapping exposed_pages{2 * page};
  Region exposed{domain, exposed_pages.data(), page, any_access};
  Buffer scratch{domain, 2 * max_eager_message};
  Pair pair{domain};
};

// Sends `frames` to a posted receive, which must fail and stay within its buffer.
inline void spoil_receive(Target& target, RawPeer& rogue, const std::vector<Bytes>& frames) {
  fill_pattern(target.scratch.slice(), untouched);
  Operation receive;
  target.endpoint().post_receive(receive, target.scratch.slice(max_eager_message, max_eager_message));
  for (const Bytes& frame : frames) rogue.send(frame);
  require(target.endpoint().await(receive) != 0, "the receive succeeded");
  check_pattern(target.scratch.slice(0, max_eager_message), untouched, "the memory before a receive");
}

}  // namespace faults
