// SPDX-License-Identifier: BSD-2-Clause
// A peer that speaks ofi_rxm's protocol is held to it as a native one is to ours.
#include <rdma/fi_atomic.h>
#include <unistd.h>

#include "protocol/rxm/handshake.hpp"
#include "test/faults/scenarios.hpp"
#include "test/faults/target.hpp"

namespace faults {
namespace {

using namespace forkverbs::protocol::rxm;
using faults::Bytes;

constexpr size_t eager_limit = 16384;
constexpr size_t rendezvous_size = 200'000;

// A raw peer that has shaken hands as ofi_rxm does.
class Stock : public RawPeer {
 public:
  explicit Stock(Target& target, FlowControl flow_control = FlowControl::off) : RawPeer(target.progress()) {
    const Address own = listen();
    const Request request{
        .listening_port = port_of(own), .flow_control = flow_control, .eager_limit = eager_limit};
    require(connect(target.endpoint().name(), join(request)).is_accepted, "a proper request was refused");
    index = target.domain.insert(own);
  }

  fi_addr_t index = FI_ADDR_NOTAVAIL;
};

Bytes segment(Place place, size_t total, size_t size) {
  return join(Header{.type = Type::segment,
                     .segment_size = static_cast<uint16_t>(size),
                     .argument = static_cast<uint8_t>(place),
                     .size = total},
              filler(size));
}

Bytes offer(size_t size, uint8_t count, Range range) {
  return join(Header{.type = Type::offer, .size = size}, RangeList{{range}, count});
}

Bytes addition(RemoteSlice at, uint64_t elements = 1, uint64_t range_count = 1) {
  return join(
      Header{.type = Type::atomic, .op = Op::atomic, .tag = FI_UINT64 | FI_SUM << 8U | range_count << 16U},
      Range{at.address, elements, at.key}, filler(3 * sizeof(Range)), uint64_t{0});
}

// Has the target offer a message, and answers with what `answer` makes of its id. The send must fail.
void answer_offer(Target& target, Stock& stock, const std::function<Bytes(uint64_t id)>& answer) {
  const Buffer message(target.domain, rendezvous_size);
  Operation send;
  target.endpoint().post_send(send, message.slice(), stock.index);
  stock.send(answer(load<Header>(stock.receive()).id));
  require(target.endpoint().await(send) != 0, "the send succeeded");
}

struct Offence {
  const char* name;
  void (*commit)(Target&, Stock&);
};

constexpr Offence offences[] = {
    {"empty", [](Target&, Stock& stock) { stock.send({}); }},
    {"half-a-header", [](Target&, Stock& stock) { stock.send(Bytes(32, std::byte{control_version})); }},
    {"wrong-version", [](Target&, Stock& stock) { stock.send(join(Header{.version = 3})); }},
    {"unknown-type", [](Target&, Stock& stock) { stock.send(join(Header{.type = Type{99}})); }},
    {"unknown-op", [](Target&, Stock& stock) { stock.send(join(Header{.op = Op{3}})); }},
    // The rest would be what an earlier packet left in the buffer.
    {"eager-cut-short", [](Target&, Stock& stock) { stock.send(join(Header{.size = 100}, filler(10))); }},
    {"stray-segment", [](Target&, Stock& stock) { stock.send(segment(Place::last, 10, 5)); }},
    {"huge-segments", [](Target&, Stock& stock) { stock.send(segment(Place::first, size_t{1} << 32, 5)); }},
    {"segment-too-long",
     [](Target& target, Stock& stock) {
       spoil_receive(target, stock, {segment(Place::first, 10, 5), segment(Place::last, 10, 6)});
     }},
    {"two-first-segments",
     [](Target& target, Stock& stock) {
       spoil_receive(target, stock, {segment(Place::first, 10, 5), segment(Place::first, 10, 5)});
     }},
    {"no-ranges", [](Target&, Stock& stock) { stock.send(offer(0, 0, {})); }},
    {"five-ranges",
     [](Target&, Stock& stock) {
       stock.send(offer(8, 5, {0, 8, 0}));
     }},
    {"ranges-too-short",
     [](Target&, Stock& stock) {
       stock.send(offer(100, 1, {0, 99, 0}));
     }},
    {"key-in-an-offer",
     [](Target& target, Stock& stock) {
       spoil_receive(target, stock, {offer(page, 1, {page, page, 0xbad})});
     }},
    {"stray-read-done", [](Target&, Stock& stock) { stock.send(join(Header{.type = Type::read_done})); }},
    {"stray-write-done", [](Target&, Stock& stock) { stock.send(join(Header{.type = Type::write_done})); }},
    {"id-with-high-bits",
     [](Target& target, Stock& stock) {
       answer_offer(target, stock, [](uint64_t id) {
         return join(Header{.type = Type::read_done, .id = id ^ uint64_t{1} << 33});
       });
     }},
    {"atomic-reply-to-an-offer",
     [](Target& target, Stock& stock) {
       answer_offer(target, stock, [](uint64_t id) {
         return join(Header{.type = Type::atomic_reply, .id = id}, AtomicReply{});
       });
     }},
    {"write-to-no-ranges",
     [](Target& target, Stock& stock) {
       answer_offer(target, stock, [](uint64_t id) {
         return join(Header{.type = Type::write_here, .id = id}, RangeList{});
       });
     }},
    {"credits-never-agreed", [](Target&, Stock& stock) { stock.send(join(Header{.type = Type::credit})); }},
    {"atomic-on-five-ranges",
     [](Target& target, Stock& stock) { stock.send(addition(target.exposed.remote(), 1, 5)); }},
    // Its size in bytes is 8, modulo 2^64.
    {"atomic-count-overflows",
     [](Target& target, Stock& stock) {
       stock.send(addition(target.exposed.remote(), (uint64_t{1} << 61) + 1));
     }},
};

void commit(const Offence& offence) {
  Target target(FI_EP_RDM);
  Stock stock(target);
  offence.commit(target, stock);
  stock.await_disconnection();
  target.require_unharmed();
}

void keys() {
  Target target(FI_EP_RDM);
  Stock stock(target);
  const auto status_at = [&](RemoteSlice at) -> int {
    stock.send(addition(at));
    return load<AtomicReply>(stock.receive(), sizeof(Header)).status;
  };
  const RemoteSlice exposed = target.exposed.remote();
  require(exposed.key > UINT32_MAX, "the key has no upper half to lose");
  require(status_at(exposed) == 0, "a proper atomic failed");
  require(status_at({exposed.address, static_cast<uint32_t>(exposed.key)}) == 0, "half a key was refused");
  const RemoteSlice local = target.local.remote();
  for (const RemoteSlice wrong :
       {local, RemoteSlice{local.address, static_cast<uint32_t>(local.key)}, target.exposed.remote(page),
        RemoteSlice{exposed.address, static_cast<uint32_t>(exposed.key ^ 1)}}) {
    require(status_at(wrong) == -FI_EACCES, "an atomic with a wrong key or address was not denied");
  }
  target.require_unharmed();
}

void key_of_a_finished_send() {
  Target target(FI_EP_RDM);
  Stock stock(target);
  const Buffer message(target.domain, rendezvous_size);
  Operation send;
  target.endpoint().post_send(send, message.slice(), stock.index);
  const Bytes offered = stock.receive();
  const Range range = load<RangeList>(offered, sizeof(Header)).ranges[0];
  require(load<Header>(offered).id > UINT32_MAX, "the id could be taken for that of another peer");
  require(stock.read({range.address, range.key}, 8) == IBV_WC_SUCCESS, "the offered key did not work");
  stock.send(join(Header{.type = Type::read_done, .id = load<Header>(offered).id}));
  target.endpoint().complete(send, "the send");
  require(stock.read({range.address, range.key}, 8) != IBV_WC_SUCCESS, "the key outlived its send");
}

// Needs FI_OFI_RXM_USE_RNDV_WRITE=1. Preparing to sleep looks at connection events before it looks at the
// queues.
void written_just_before_closing() {
  const Domain domain(options_for(FI_EP_RDM));
  const Buffer buffer(domain, page);
  Endpoint endpoint(domain, {.wait = FI_WAIT_FD});
  Operation receive;
  endpoint.post_receive(receive, buffer.slice());
  bool is_polled = true;
  std::optional<RawPeer> stock{std::in_place, [&] { return is_polled ? endpoint.progress() : 0; }};
  require(stock
              ->connect(endpoint.name(),
                        join(Request{.flow_control = FlowControl::off, .eager_limit = eager_limit}))
              .is_accepted,
          "a proper request was refused");
  stock->send(offer(8, 1, {0, 8, 0}));
  const Range range = load<RangeList>(stock->receive(), sizeof(Header)).ranges[0];
  is_polled = false;
  require(stock->write({range.address, range.key}, 8) == IBV_WC_SUCCESS, "the write failed");
  stock->send(join(Header{.type = Type::write_done}));
  stock.reset();
  usleep(300'000);
  fid* queue = &endpoint.cq()->fid;
  fi_trywait(domain.fabric(), &queue, 1);
  endpoint.complete(receive, "a receive whose bytes had all arrived");
}

// Needs FI_OFI_RXM_BUFFER_SIZE=8192.
void atomics_fit_a_small_buffer() {
  const Domain domain(options_for(FI_EP_RDM));
  size_t count = 0;
  check(fi_compare_atomicvalid(Endpoint(domain).get(), FI_UINT64, FI_CSWAP, &count),
        "fi_compare_atomicvalid");
  require(count == 506, "the count is not what fits a packet");
}

// The target starts with one credit, and must keep its last for returning ours.
void credits() {
  Target target(FI_EP_RDM);
  Stock stock(target, FlowControl::on);
  const auto first = load<Header>(stock.receive());
  require(first.type == Type::credit && first.argument == window - 1, "the first packet gave no window");
  std::array<Operation, 3> sends;
  for (Operation& send : sends) target.endpoint().post_send(send, target.local.slice(0, 8), stock.index);
  stock.send(join(Header{.type = Type::credit, .argument = 3}));
  for (size_t i = 0; i < 2; ++i)
    require(load<Header>(stock.receive()).type == Type::eager, "no message came");
  for (size_t i = 1; i < window / 2; ++i) stock.send(join(Header{}));
  const auto returned = load<Header>(stock.receive());
  require(returned.type == Type::credit && returned.argument == window / 2, "the last credit was misspent");
  stock.send(join(Header{.type = Type::credit, .argument = 2}));
  for (Operation& send : sends) target.endpoint().complete(send, "a send");
}

void requests() {
  Target target(FI_EP_RDM);
  const auto refusal_of = [&](const Request& request) {
    const RawPeer::Answer answer =
        RawPeer(target.progress()).connect(target.endpoint().name(), join(request));
    require(!answer.is_accepted, "a wrong request was accepted");
    return load<Refusal>(answer.data).reason;
  };
  for (const Request& wrong :
       {Request{.eager_limit = eager_limit / 2}, Request{.version = 2, .eager_limit = eager_limit},
        Request{.byte_order = 1, .eager_limit = eager_limit}}) {
    require(refusal_of(wrong) == Reason::refused, "the refusal has the wrong reason");
  }
  Request request{.listening_port = 7, .eager_limit = eager_limit, .process = 1};
  RawPeer first(target.progress());
  require(first.connect(target.endpoint().name(), join(request)).is_accepted, "a proper request was refused");
  require(refusal_of(request) == Reason::already, "one process got a second connection");
  request.process = 2;
  RawPeer restarted(target.progress());
  require(restarted.connect(target.endpoint().name(), join(request)).is_accepted, "a restart was refused");
  first.await_disconnection();
  target.require_unharmed();
}

}  // namespace

void add_bad_rxm_peers(Scenarios& scenarios) {
  const auto add = [&](const std::string& name, const std::function<void()>& body) {
    scenarios.push_back({"bad/rxm/" + name, [body](const Channel&) { body(); }});
  };
  for (const Offence& offence : offences) add(offence.name, [&] { commit(offence); });
  add("keys", keys);
  add("key-of-a-finished-send", key_of_a_finished_send);
  add("credits", credits);
  add("requests", requests);
  scenarios.push_back({"bad/rxm-settings/writes", [](const Channel&) { written_just_before_closing(); }});
  scenarios.push_back(
      {"bad/rxm-settings/small-buffer", [](const Channel&) { atomics_fit_a_small_buffer(); }});
}

}  // namespace faults
