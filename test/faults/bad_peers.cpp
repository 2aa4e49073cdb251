// SPDX-License-Identifier: BSD-2-Clause
// A peer that breaks the protocol loses its link, and touches and learns nothing that was not offered to it.
#include <rdma/fi_atomic.h>

#include <algorithm>
#include <cstring>

#include "rdm/handshake.hpp"
#include "test/faults/raw_peer.hpp"
#include "test/faults/scenarios.hpp"

namespace faults {
namespace {

using namespace forkverbs::rdm::wire;
using faults::Bytes;

constexpr size_t page = 4096;
constexpr uint64_t untouched = 7;

Bytes filler(size_t length) {
  return Bytes(length, std::byte{'x'});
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

// A raw peer that has shaken hands properly.
class Rogue : public RawPeer {
 public:
  explicit Rogue(Target& target) : RawPeer(target.progress()) {
    const Address own = listen();
    sockaddr_in address{};
    std::memcpy(&address, own.bytes, sizeof address);
    const Answer answer =
        connect(target.endpoint().name(),
                join(Hello{.incarnation = 1, .attempt = 1, .listening_port = ntohs(address.sin_port)}));
    require(answer.is_accepted, "a proper hello was refused");
    slot = load<Hello>(answer.data.data()).slot;
    index = target.domain.insert(own);
  }

  Header header(Type type) const { return {type, 0, 0, slot}; }

  // The next frame that is not a bare credit.
  Bytes hear() {
    Bytes frame = receive();
    while (load<Header>(frame.data()).type == Type::credit) frame = receive();
    return frame;
  }

  uint32_t slot = 0;
  fi_addr_t index = FI_ADDR_NOTAVAIL;
};

Details details_of(const Bytes& frame) {
  require(frame.size() >= sizeof(Header) + sizeof(Details), "a frame is too short for its details");
  return load<Details>(&frame[sizeof(Header)]);
}

// Has the target announce a message, and answers with `reply`. The send must fail.
void answer_announcement(Target& target, Rogue& rogue, Type type, Details reply, const Bytes& payload = {}) {
  Operation send;
  target.endpoint().post_send(send, target.scratch.slice(), rogue.index);
  reply.id = details_of(rogue.hear()).id;
  rogue.send(join(rogue.header(type), reply, payload));
  require(target.endpoint().await(send) != 0, "the send succeeded");
}

// Sends `frames` to a posted receive, which must fail and stay within its buffer.
void spoil_receive(Target& target, Rogue& rogue, const std::vector<Bytes>& frames) {
  fill_pattern(target.scratch.slice(), untouched);
  Operation receive;
  target.endpoint().post_receive(receive, target.scratch.slice(max_eager_message, max_eager_message));
  for (const Bytes& frame : frames) rogue.send(frame);
  require(target.endpoint().await(receive) != 0, "the receive succeeded");
  check_pattern(target.scratch.slice(0, max_eager_message), untouched, "the memory before a receive");
}

// Soft-RoCE does not tell the target that it has refused a write, so the target finds out when it sends.
void write_wrongly(Target& target, Rogue& rogue, RemoteSlice to) {
  require(rogue.write(to, 8) != IBV_WC_SUCCESS, "the write succeeded");
  Operation send;
  target.endpoint().post_send(send, target.local.slice(), rogue.index);
  require(target.endpoint().await(send) != 0, "the link outlived a wrong write");
}

struct Offence {
  const char* name;
  void (*commit)(Target&, Rogue&);
};

constexpr Offence wrong_lengths[] = {
    {"empty", [](Target&, Rogue& rogue) { rogue.send({}); }},
    {"half-a-header", [](Target&, Rogue& rogue) { rogue.send(filler(sizeof(Header) / 2)); }},
    {"longer-than-a-frame",
     [](Target&, Rogue& rogue) { rogue.send(join(rogue.header(Type::message), filler(max_frame))); }},
    {"no-tag",
     [](Target&, Rogue& rogue) {
       rogue.send(join(Header{Type::message, tagged_flag, 0, rogue.slot}));
     }},
    {"no-details", [](Target&, Rogue& rogue) { rogue.send(join(rogue.header(Type::announce))); }},
    {"huge-eager",
     [](Target&, Rogue& rogue) {
       rogue.send(join(rogue.header(Type::start), Details{.length = max_message}));
     }},
    {"ranges-too-short",
     [](Target&, Rogue& rogue) {
       rogue.send(
           join(rogue.header(Type::announce), Details{.length = 100, .range_count = 1}, Range{0, 99, 0}));
     }},
    {"segment-too-long",
     [](Target& target, Rogue& rogue) {
       spoil_receive(target, rogue,
                     {join(rogue.header(Type::start), Details{.length = 10, .id = no_id}, filler(5)),
                      join(rogue.header(Type::more), filler(6))});
     }},
    {"clear-too-much",
     [](Target& target, Rogue& rogue) {
       answer_announcement(target, rogue, Type::clear, {.length = target.scratch.size() + 1});
     }},
    {"done-with-payload",
     [](Target& target, Rogue& rogue) { answer_announcement(target, rogue, Type::done, {}, filler(8)); }},
};

constexpr Offence wrong_numbers[] = {
    {"unknown-type", [](Target&, Rogue& rogue) { rogue.send(join(rogue.header(Type{99}), Details{})); }},
    {"unknown-flag",
     [](Target&, Rogue& rogue) {
       rogue.send(join(Header{Type::message, 128, 0, rogue.slot}));
     }},
    {"unknown-slot",
     [](Target&, Rogue& rogue) {
       rogue.send(join(Header{Type::message, 0, 0, UINT32_MAX}));
     }},
    {"slot-of-another",
     [](Target&, Rogue& rogue) {
       rogue.send(join(Header{Type::message, 0, 0, rogue.slot - 1}));
     }},
    {"credits-never-given",
     [](Target&, Rogue& rogue) {
       rogue.send(join(Header{Type::credit, 0, 1, rogue.slot}));
     }},
    // Wants FI_FORKVERBS_UNEXPECTED_LIMIT at 256 KiB or less.
    {"hold-ignored",
     [](Target&, Rogue& rogue) {
       const Bytes frame = join(Header{Type::message, tagged_flag, 0, rogue.slot}, filler(max_payload));
       for (size_t i = 0; i < 4 * size_t{window} && rogue.send(frame) == IBV_WC_SUCCESS;) ++i;
     }},
    {"stray-segment", [](Target&, Rogue& rogue) { rogue.send(join(rogue.header(Type::more), filler(1))); }},
    {"stray-data",
     [](Target&, Rogue& rogue) { rogue.send(join(rogue.header(Type::data), Details{}, filler(1))); }},
    {"stray-done",
     [](Target&, Rogue& rogue) { rogue.send(join(rogue.header(Type::done), Details{.id = 5})); }},
    {"announced-key",
     [](Target& target, Rogue& rogue) {
       spoil_receive(target, rogue,
                     {join(rogue.header(Type::announce), Details{.length = page, .range_count = 1},
                           Range{page, page, 0xbad})});
     }},
    {"write-without-access",
     [](Target& target, Rogue& rogue) { write_wrongly(target, rogue, target.local.remote()); }},
    {"write-past-the-end",
     [](Target& target, Rogue& rogue) { write_wrongly(target, rogue, target.exposed.remote(page - 4)); }},
};

void commit(const Offence& offence) {
  Target target(FI_EP_RDM);
  Rogue rogue(target);
  offence.commit(target, rogue);
  rogue.await_disconnection();
  target.require_unharmed();
}

// A sound peer can be given a wrong key by its application, so these only fail.
void wrong_keys() {
  Target target(FI_EP_RDM);
  Rogue rogue(target);
  const auto verdict_on = [&](const Bytes& frame) {
    rogue.send(frame);
    return details_of(rogue.hear()).verdict;
  };
  const auto add_at = [&](RemoteSlice at, uint64_t operand = 1) {
    const Details details{.subject = AtomicCode{0, FI_SUM, FI_UINT64}.pack(), .length = 8, .range_count = 1};
    return verdict_on(join(rogue.header(Type::atomic), details, Range{at.address, 8, at.key}, operand));
  };
  const RemoteSlice exposed = target.exposed.remote();
  require(add_at(exposed, 0) == Verdict::success, "a proper atomic failed");
  for (const RemoteSlice wrong :
       {target.local.remote(), target.exposed.remote(page),
        RemoteSlice{target.local.remote().address, exposed.key},
        RemoteSlice{exposed.address, exposed.key ^ 1}, RemoteSlice{UINT64_MAX - 3, exposed.key}}) {
    require(add_at(wrong) == Verdict::denied, "an atomic with a wrong key or address was not denied");
  }
  require(verdict_on(join(rogue.header(Type::key_query), Details{.subject = target.local.remote().key})) ==
              Verdict::denied,
          "the key of a region without remote access was given out");
  target.require_unharmed();
}

// The pools have carried another peer's secrets. A frame holds its header and its own bytes, and no more.
void stale_bytes() {
  Target target(FI_EP_RDM);
  for (uint64_t i = 0; i < 4; ++i) exchange(target.pair.server(), target.pair.client(), max_eager_message, i);
  Rogue rogue(target);
  const Mapping zeroes(max_eager_message);
  for (const size_t size : {0, 1, 193, 1023, 8191, 8193, 20001}) {
    Operation send;
    target.endpoint().post_send(send, zeroes.slice().part(0, size), rogue.index);
    size_t heard = 0;
    do {
      const Bytes frame = rogue.hear();
      const bool has_details = load<Header>(frame.data()).type == Type::start;
      const auto payload = std::span(frame).subspan(sizeof(Header) + (has_details ? sizeof(Details) : 0));
      require(std::ranges::all_of(payload, [](std::byte each) { return each == std::byte{}; }),
              "stale bytes left");
      require(!has_details ||
                  std::ranges::equal(join(details_of(frame)), join(Details{.length = size, .id = no_id})),
              "stale bytes left in unused fields");
      heard += payload.size();
    } while (heard < size);
    require(heard == size, "more bytes left than the message has");
    target.endpoint().complete(send, "a send");
  }
}

std::vector<std::pair<Bytes, Reason>> wrong_hellos() {
  return {{{}, Reason::foreign},
          {filler(56), Reason::foreign},
          {join(Hello{.newest_version = 9, .oldest_version = version + 1}), Reason::no_common_version},
          {join(Hello{.newest_version = 0, .oldest_version = 0}), Reason::no_common_version}};
}

void foreign_callers() {
  Target target(FI_EP_RDM);
  for (const auto& [hello, reason] : wrong_hellos()) {
    const RawPeer::Answer answer = RawPeer(target.progress()).connect(target.endpoint().name(), hello);
    require(!answer.is_accepted, "a wrong hello was accepted");
    require(answer.data.size() >= sizeof(Refusal) && load<Refusal>(answer.data.data()).reason == reason,
            "the refusal has the wrong reason");
  }
  target.require_unharmed();
}

void foreign_listeners() {
  Target target(FI_EP_RDM);
  for (const auto& wrong : wrong_hellos()) {
    RawPeer foreigner(target.progress());
    Operation send;
    target.endpoint().post_send(send, target.local.slice(), target.domain.insert(foreigner.listen()));
    foreigner.accept(wrong.first);
    require(target.endpoint().await(send) == EPROTO, "a send to a foreign listener did not end in EPROTO");
  }
  target.require_unharmed();
}

// Its connection data claims more than there is, and then its message is longer than the receive.
void foreign_msg_caller() {
  Target target(FI_EP_MSG);
  const Listener listener(target.domain);
  std::optional<Endpoint> accepted;
  Operation receive;
  RawPeer foreigner([&] {
    if (const Info request = listener.poll_request()) {
      accepted.emplace(start_accept(target.domain, *request));
      accepted->post_receive(receive, target.scratch.slice(page, page));
    }
    if (accepted) accepted->progress();
  });
  require(foreigner.connect(listener.name(), Bytes(56, std::byte{255})).is_accepted,
          "the request was refused");
  foreigner.send(filler(page + 1));
  require(accepted.value().await(receive) != 0, "a message that is too long was received");
  require(target.scratch.data()[2 * page] == 0, "the message overran its receive");
  foreigner.await_disconnection();
  target.require_unharmed();
}

}  // namespace

void add_bad_peers(Scenarios& scenarios) {
  const auto add = [&](const std::string& name, const std::function<void()>& body) {
    scenarios.push_back({"bad/" + name, [body](const Channel&) { body(); }});
  };
  for (const Offence& offence : wrong_lengths)
    add(std::string("length/") + offence.name, [&] { commit(offence); });
  for (const Offence& offence : wrong_numbers)
    add(std::string("number/") + offence.name, [&] { commit(offence); });
  add("keys", wrong_keys);
  add("stale-bytes", stale_bytes);
  add("foreign-callers", foreign_callers);
  add("foreign-listeners", foreign_listeners);
  add("foreign-msg-caller", foreign_msg_caller);
}

}  // namespace faults
