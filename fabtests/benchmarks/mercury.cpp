// SPDX-License-Identifier: BSD-2-Clause
// A client that makes Mercury's calls, under DAOS's settings, to a server on the stock provider.
#include <rdma/fi_tagged.h>
#include <unistd.h>

#include <cstring>

#include "fabtests/benchmarks/session.hpp"
#include "fabtests/benchmarks/stopped_clock.hpp"
#include "fabtests/common/process.hpp"
#include "fabtests/common/sleep.hpp"

namespace fabtests::bench {
namespace {

// About what CaRT's headers and a few arguments take, in buffers of Mercury's size.
constexpr size_t request_size = 256;
constexpr size_t reply_size = 128;
constexpr size_t buffer_size = 4096;
constexpr size_t read_count = 16;
constexpr uint64_t tag = 7;
constexpr double an_hour = 3600;
// For the NIC to write the completions of a message that has arrived.
constexpr useconds_t settling = 2000;

// libfabric reads these once, so the process must not have used it yet.
void choose_provider(bool is_stock) {
  const char* build = std::getenv("FORKVERBS_BUILD");
  require(build != nullptr, "FORKVERBS_BUILD is not set: use scripts/bench");
  const std::string alias = std::string(build) + "/prov/forkverbs/as-verbs/.libs";
  setenv("FI_PROVIDER_PATH", is_stock ? "/nonexistent" : alias.c_str(), 1);
  setenv("FI_OFI_RXM_USE_SRX", "1", 1);
  setenv("FI_MR_CACHE_MAX_COUNT", "0", 1);
}

// What Mercury calls a class. Requests are untagged, and start with the address to answer.
class Class {
 public:
  Class(const Options& options, bool is_stock) : domain_(find(options)) {
    require((domain_.info().domain_attr->mr_key_size == 4) == is_stock, "the wrong provider answered");
    fill_pattern(reply(), 1);
    const Address name = endpoint_.name();
    std::memcpy(request().data, &name, sizeof name);
  }

  Address name() const { return endpoint_.name(); }
  void set_server(const Address& server) { endpoint_.set_peer(domain_.insert(server)); }

  // Each step waits for its turn, so that the client finds the same completions at the same polls.
  void serve(const Channel& turns) {
    Address known;
    for (;;) {
      Operation received;
      Operation sent;
      const Slice into = request();
      check(fi_recv(endpoint_.get(), into.data, buffer_size, into.desc, FI_ADDR_UNSPEC, &received),
            "fi_recv");
      await_asleep(endpoint_, received, "a request", Deadline(an_hour));
      require(received.length == request_size && received.data == tag, "a request is wrong");
      const Address& caller = *static_cast<const Address*>(into.data);
      if (caller != known) endpoint_.set_peer(domain_.insert(known = caller));
      turns.notify();
      turns.await();
      endpoint_.retry("fi_tsend", [&] {
        return fi_tsend(endpoint_.get(), reply().data, reply_size, reply().desc, endpoint_.peer(), tag,
                        &sent);
      });
      endpoint_.complete(sent, "a reply");
      turns.notify();
    }
  }

  // It polls once while the server works, and then until it has both completions.
  void call(Meter& meter, const Channel& turns) {
    fid_ep* ep = endpoint_.get();
    const fi_addr_t server = endpoint_.peer();
    const Slice from = request();
    const Slice into = reply();
    Operation sent;
    Operation received;
    fill_pattern(into, 0);
    check(meter.count(
              [&] { return fi_trecv(ep, into.data, buffer_size, into.desc, server, tag, 0, &received); }),
          "fi_trecv");
    endpoint_.retry("fi_senddata", [&] {
      return meter.count(
          [&] { return fi_senddata(ep, from.data, from.size, from.desc, tag, server, &sent); });
    });
    size_t completions = 0;
    for (Deadline deadline; !is_connected_ && !turns.readable(); deadline.pause("a connection"))
      completions += poll(meter);
    is_connected_ = true;
    turns.await();
    usleep(settling);
    completions += poll(meter);
    turns.notify();
    turns.await();
    usleep(settling);
    for (Deadline deadline; (completions += poll(meter)) < 2;) deadline.pause("a reply");
    check_pattern(into, 1, "a reply");
  }

 private:
  static Info find(Options options) {
    options.provider = "verbs;ofi_rxm";
    options.caps = FI_MSG | FI_TAGGED | FI_RMA | FI_DIRECTED_RECV | FI_MULTI_RECV;
    const Info hints = make_hints(options);
    hints->ep_attr->protocol = FI_PROTO_RXM;
    hints->tx_attr->op_flags = FI_INJECT_COMPLETE;
    return get_info(options, *hints);
  }

  Slice request() const { return memory_.slice(0, request_size); }
  Slice reply() const { return memory_.slice(buffer_size, reply_size); }

  size_t poll(Meter& meter) {
    fid_cq* cq = endpoint_.cq();
    fi_cq_tagged_entry entries[read_count];
    const ssize_t count = meter.count([&] { return fi_cq_read(cq, entries, read_count); });
    return count == -FI_EAGAIN ? 0 : check(count, "fi_cq_read");
  }

  Domain domain_;
  Buffer memory_{domain_, 2 * buffer_size};
  Endpoint endpoint_{domain_, with_wait_fd};
  bool is_connected_ = false;
};

class Server : public Child {
 public:
  explicit Server(const Options& options)
      : Child([&](const Channel& turns) {
          choose_provider(true);
          Class server(options, true);
          turns.send(server.name());
          server.serve(turns);
        }),
        name(channel().receive<Address>()) {}

  const Address name;
};

bool means_stock(const Session& session) {
  return session.options().provider != "forkverbs";
}

}  // namespace

void measure_rpc(Session& session, const std::string& figure) {
  constexpr size_t rounds = 128;
  const Server server(session.options());
  choose_provider(means_stock(session));
  Class client(session.options(), means_stock(session));
  client.set_server(server.name);
  Meter& meter = session.meter();
  const auto run = [&] {
    for (size_t i = 0; i < rounds; ++i) client.call(meter, server.channel());
  };
  client.call(meter, server.channel());
  meter.set_hurried(false);
  const StoppedClock clock;
  run();
  meter.start();
  run();
  session.report(figure, meter.stop(session.options().provider + "." + figure) / rounds);
  session.report(figure + ".messages", rounds);
}

void measure_worker(Session& session) {
  const Server server(session.options());
  choose_provider(means_stock(session));
  Meter idle;
  Class parent(session.options(), means_stock(session));
  parent.set_server(server.name);
  parent.call(idle, server.channel());
  Child worker([&](const Channel&) {
    Class own(session.options(), means_stock(session));
    own.set_server(server.name);
    for (int i = 0; i < 16; ++i) own.call(idle, server.channel());
    session.report("worker-pinned", kibibytes_in("/proc/self/status", "VmPin:"));
  });
  worker.join("the worker");
}

}  // namespace fabtests::bench
