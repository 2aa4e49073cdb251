// SPDX-License-Identifier: BSD-2-Clause
// The private data of an RDM endpoint's connection messages.
#include "protocol/rxm/handshake.hpp"
#include "test/fuzz/support.hpp"

using fuzz::insist;
using namespace forkverbs::protocol::native::wire;

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const Bytes bytes = std::as_bytes(std::span{data, size});
  const auto refusal = decode_refusal(bytes);
  insist(!refusal || (refusal->mark == magic && std::memcmp(&*refusal, data, sizeof(Refusal)) == 0));

  const auto [hello, fault] = decode_hello(bytes);
  // No message belongs to both protocols.
  namespace rxm = forkverbs::protocol::rxm;
  const bool is_rxm = rxm::decode_request(bytes) != nullptr || rxm::decode_acceptance(bytes) != nullptr;
  insist(!(is_rxm && refusal) && !(hello && size > sizeof(Hello) && rxm::decode_refusal(bytes)));
  insist(!rxm::is_from_forkverbs(bytes) || size >= sizeof(rxm::MarkedRequest));
  if (!hello) {
    insist(fault == Reason::foreign || (refusal && fault == Reason::no_common_version));
    return 0;
  }
  insist(hello->mark == magic && hello->oldest_version <= version && version <= hello->newest_version);
  insist(std::memcmp(&*hello, data, sizeof(Hello)) == 0);

  // When two requests cross, exactly one is accepted.
  const Hello ours{.incarnation = uint32_t{hello->attempt}};
  const Standing asking{.state = Standing::State::asking};
  const bool we_accept = decide(ours.incarnation, asking, *hello) == Decision::accept;
  const bool they_accept = decide(hello->incarnation, asking, ours) == Decision::accept;
  insist(ours.incarnation == hello->incarnation || we_accept != they_accept);
  return 0;
}
