// SPDX-License-Identifier: BSD-2-Clause
// A child uses the endpoints and queues that its parent opened.
#include <poll.h>
#include <rdma/fi_tagged.h>
#include <sys/resource.h>

#include "fabtests/fork/session.hpp"

namespace fabtests::fork_suite {
namespace {

constexpr size_t small_size = 64;
// Too large for a provider to take off the sender's hands before the receiver asks for it.
constexpr size_t unbuffered_size = size_t{1} << 20;

void connection(const Context& context) {
  Client parent(context);
  Session& session = parent.session;
  session.arm();
  Child child([&](const Channel& channel) {
    // By now the parent's reply is on its way, or waits in the queue that both processes can see.
    channel.await();
    Endpoint& inherited = session.endpoint();
    session.resume();
    Operation send;
    const Slice data = session.buffer().slice(0, small_size);
    const ssize_t result = fi_send(inherited.get(), data.data, data.size, data.desc, FI_ADDR_UNSPEC, &send);
    require(result != -FI_EAGAIN, "a send on the inherited connection asks to be tried again");
    require(result < 0 || inherited.await(send) != 0, "a send on the inherited connection succeeded");
    session.converse();
  });
  session.request();
  child.channel().notify();
  child.join("child", child_deadline());
  session.collect();
  session.converse();
}

void listener(const Context& context) {
  const Domain domain(context.options);
  const Listener listening(domain);
  Child child([&](const Channel& channel) {
    channel.await();
    do {
      require(!listening.poll_request(), "the inherited listener took a connection");
    } while (!channel.readable(1));
  });

  // The parent leaves the request alone for a while, so that the child has every chance to take it.
  Endpoint client = start_connect(domain, listening.name());
  child.channel().notify();
  for (const Deadline end(0.3); !end.expired() && !child.finished(); child.channel().readable(5)) {
    require(!poll_event(client.eq()), "the connection was answered before the parent saw it");
  }
  if (!child.finished()) child.channel().notify();
  child.join("child", child_deadline());

  Info request;
  for (Deadline deadline; !(request = listening.poll_request());) {
    require(!poll_event(client.eq()), "the parent's listener no longer takes connections");
    deadline.pause("the connection request");
  }
  Endpoint server = start_accept(domain, *request);
  client.expect_event(FI_CONNECTED, "FI_CONNECTED");
  server.expect_event(FI_CONNECTED, "FI_CONNECTED");
  exchange(client, server, small_size, 1);
}

void endpoint(const Context& context) {
  Client parent(context);
  const Address address = parent.session.endpoint().name();
  in_child([&] {
    require(parent.session.endpoint().name() != address, "the endpoint still has the parent's address");
    parent.session.converse();
  });
  require(parent.session.endpoint().name() == address, "the parent's address changed");
  parent.session.converse();
}

void posted_receive(const Context& context) {
  Client parent(context, with_srx(context));
  const Buffer target(parent.domain, parent.session.capacity());
  fill_pattern(target.slice(), 1);
  parent.session.arm(target.slice());
  in_child([&] {
    parent.session.resume();
    parent.session.converse();
  });
  parent.session.endpoint().progress();
  require(!parent.session.reply().done, "the child's traffic completed the parent's receive");
  check_pattern(target.slice(), 1, "the parent's buffer, after the child received into its own");
  parent.session.converse();
}

// Sends to two tagged receives in the opposite order to that in which they were posted.
void fill_tagged_receives(Pair& pair, const Buffer& buffer, std::span<Operation, 2> receives, uint64_t seed) {
  Endpoint& client = pair.client();
  const fi_addr_t server = client.domain().insert(pair.server().name());
  const Slice out = buffer.slice(2 * small_size, small_size);
  for (const uint64_t tag : {1, 0}) {
    Operation send;
    fill_pattern(out, seed + tag);
    client.retry("fi_tsend",
                 [&] { return fi_tsend(client.get(), out.data, out.size, out.desc, server, tag, &send); });
    client.complete(send, "a tagged send");
    pair.server().complete(receives[tag], "a tagged receive");
    check_pattern(buffer.slice(tag * small_size, small_size), seed + tag, "a tagged message");
  }
}

void tagged_receives(const Context& context) {
  const Domain domain(context.options);
  const Buffer buffer(domain, 3 * small_size);
  Pair pair(domain);
  Operation receives[2];
  for (const uint64_t tag : {0, 1}) {
    const Slice in = buffer.slice(tag * small_size, small_size);
    check(fi_trecv(pair.server().get(), in.data, in.size, in.desc, FI_ADDR_UNSPEC, tag, 0, &receives[tag]),
          "fi_trecv");
  }
  in_child([&] { fill_tagged_receives(pair, buffer, receives, 10); });
  fill_tagged_receives(pair, buffer, receives, 20);
}

void no_cross_talk(const Context& context) {
  const int rounds = context.full ? 500 : 20;
  Client parent(context);
  parent.session.arm();
  Child child([&](const Channel&) {
    for (int i = 0; i < rounds; ++i) parent.session.round_trip();
  });
  for (const Deadline deadline = child_deadline(); !child.finished() && !deadline.expired();) {
    parent.session.round_trip();
  }
  child.join("child", Deadline(0));
  parent.session.converse();
}

void in_flight(const Context& context) {
  const Domain domain(context.options);
  const Buffer source(domain, unbuffered_size);
  const Buffer target(domain, unbuffered_size);
  Pair pair(domain);
  exchange(pair.client(), pair.server(), small_size, 1);
  fill_pattern(source.slice(), 2);
  Operation send;
  Operation receive;
  // An RDM send waits for its receive. A MSG send must find one, and is in flight until its CQ is read.
  const bool connected = domain.type() == FI_EP_MSG;
  if (connected) pair.server().post_receive(receive, target.slice());
  pair.client().post_send(send, source.slice());
  if (!connected) linger(pair.client(), pair.server());
  if (send.done) throw Skip("the provider completes a large send that nobody receives");

  in_child(
      [&] { require(pair.client().await(send) == FI_ECANCELED, "the send did not end in FI_ECANCELED"); });
  if (!connected) pair.server().post_receive(receive, target.slice());
  pair.server().complete(receive, "the parent's receive");
  pair.client().complete(send, "the parent's send");
  check_pattern(target.slice(), 2, "the message that was in flight");
  pair.server().post_receive(receive, target.slice());
  linger(pair.client(), pair.server());
  require(!receive.done, "the message was delivered twice");
}

void unexpected_message(const Context& context) {
  const Domain domain(context.options);
  const Buffer buffer(domain, 2 * small_size);
  const Slice out = buffer.slice(0, small_size);
  const Slice in = buffer.slice(small_size, small_size);
  Pair pair(domain);
  exchange(pair.client(), pair.server(), small_size, 1);
  fill_pattern(out, 2);
  Operation send;
  pair.client().post_send(send, out);
  linger(pair.client(), pair.server());

  in_child([&] {
    Operation receive;
    pair.server().post_receive(receive, in);
    linger(pair.client(), pair.server());
    require(!receive.done, "the child received a message that was sent to its parent");
  });
  pair.server().receive(in);
  check_pattern(in, 2, "the parent's message");
}

void completions_and_counter(const Context& context) {
  const Domain domain(context.options);
  fi_cntr_attr attr{};
  fid_cntr* opened = nullptr;
  const int result = fi_cntr_open(domain.get(), &attr, &opened, nullptr);
  if (result == -FI_ENOSYS) throw Skip("the provider has no counters");
  check(result, "fi_cntr_open");
  const Fid<fid_cntr> counter(opened);
  Session session(context, domain, {.counter = opened});
  const auto await_count = [&](uint64_t count) {
    for (Deadline deadline; fi_cntr_read(opened) < count;) deadline.pause("the counter");
    require(fi_cntr_read(opened) == count, "the counter is too high");
  };

  // Waiting on the counter makes progress, but leaves the entries in the CQ.
  const Buffer buffer(domain, 2 * small_size);
  Operation send;
  Operation receive;
  Endpoint& self = session.endpoint();
  self.post_receive(receive, buffer.slice(0, small_size));
  self.post_send(send, buffer.slice(small_size, small_size), domain.insert(self.name()));
  await_count(2);
  const auto carry_on = [&] {
    require(fi_cntr_read(opened) == 2, "the counter lost its value");
    self.complete(send, "the send that had completed");
    self.complete(receive, "the receive that had completed");
    session.round_trip();
    await_count(4);
  };
  in_child(carry_on);
  carry_on();
}

int wait_fd_of(fid_cq* cq) {
  int fd = -1;
  check(fi_control(&cq->fid, FI_GETWAIT, &fd), "FI_GETWAIT");
  return fd;
}

// The reply cannot complete here unless the descriptor announces it.
void round_trip_on_descriptor(Session& session, int fd) {
  Endpoint& own = session.endpoint();
  fid* cq = &own.cq()->fid;
  for (int slept = 0; slept < 3;) {
    session.arm();
    session.request();
    while (!session.reply().done) {
      pollfd entry{fd, POLLIN, 0};
      if (fi_trywait(own.domain().fabric(), &cq, 1) == 0) {
        require(poll(&entry, 1, Deadline().milliseconds_left()) == 1, "the wait descriptor never woke");
        require(entry.revents == POLLIN, "the wait descriptor is broken");
        ++slept;
      }
      own.progress();
    }
    session.collect();
  }
}

void wait_descriptor(const Context& context) {
  Client parent(context, {.wait = FI_WAIT_FD});
  const int fd = wait_fd_of(parent.session.endpoint().cq());
  in_child([&] {
    parent.session.resume();
    require(wait_fd_of(parent.session.endpoint().cq()) == fd, "the wait descriptor's number changed");
    round_trip_on_descriptor(parent.session, fd);
  });
  round_trip_on_descriptor(parent.session, fd);
}

void failed_rebuild(const Context& context) {
  Client parent(context, with_srx(context));
  parent.session.arm();
  in_child([&] {
    rlimit usual{};
    check_errno(getrlimit(RLIMIT_NOFILE, &usual), "getrlimit");
    const rlimit none{0, usual.rlim_max};
    check_errno(setrlimit(RLIMIT_NOFILE, &none), "setrlimit");
    for (int attempt = 0; attempt < 2; ++attempt) {
      fi_cq_tagged_entry entry{};
      const ssize_t result = fi_cq_read(parent.session.endpoint().cq(), &entry, 1);
      require(result < 0 && result != -FI_EAGAIN && result != -FI_EAVAIL,
              "a call gave no error although no device can be opened");
    }
    check_errno(setrlimit(RLIMIT_NOFILE, &usual), "setrlimit");
    parent.session.resume();
    parent.session.converse();
  });
  parent.session.converse();
}

constexpr Case cases[] = {
    {"inherit/connection", on_msg | inherits, connection,
     "a connection stays the parent's; the child sees FI_SHUTDOWN and reuses the CQ and EQ"},
    {"inherit/listener", on_msg | inherits, listener,
     "an inherited listener takes none of the parent's connections"},
    {"inherit/endpoint", on_connectionless | inherits, endpoint,
     "an inherited endpoint works at a new address, with its fi_addr_t and descriptors"},
    {"inherit/posted-receive", on_any | inherits, posted_receive,
     "a posted receive (MSG: on an SRQ) is armed again on the child's copy of the buffer"},
    {"inherit/tagged-receives", on_rdm | inherits, tagged_receives,
     "posted tagged receives match in both processes"},
    {"inherit/no-cross-talk", on_connectionless | inherits, no_cross_talk,
     "both processes use one endpoint at once, and each gets only its own replies"},
    {"inherit/in-flight", on_reliable | inherits, in_flight,
     "a send in flight is cancelled in the child and delivered once for the parent"},
    {"inherit/unexpected-message", on_rdm | inherits, unexpected_message,
     "an unexpected message stays with the parent"},
    {"inherit/completions", on_rdm | inherits, completions_and_counter,
     "unread completions and counter values are kept"},
    {"inherit/wait-descriptor", on_any | inherits, wait_descriptor,
     "a CQ's wait descriptor keeps its number and wakes"},
    {"inherit/failed-rebuild", on_any | inherits, failed_rebuild,
     "a first call that cannot open the device returns an error, and a later one succeeds"},
};

}  // namespace

std::span<const Case> inherited_endpoint_cases() {
  return cases;
}

}  // namespace fabtests::fork_suite
