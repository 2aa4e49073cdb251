// SPDX-License-Identifier: BSD-2-Clause
// What one process closes or loses is its own, and nothing outlives the process that it belongs to.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <string>

#include "fabtests/fork/probes.hpp"
#include "fabtests/fork/session.hpp"

namespace fabtests::fork_suite {
namespace {

constexpr size_t message_size = 512;

void close_inherited(const Context& context) {
  Client parent(context, with_srx(context));
  Session& session = parent.session;
  Buffer spare(parent.domain, message_size);
  std::optional<Listener> listener;
  if (parent.domain.type() == FI_EP_MSG) listener.emplace(parent.domain);

  const auto close_everything = [&](bool use_first, bool region_first) {
    if (use_first) {
      session.resume();
      session.round_trip();
    }
    if (region_first) spare.close();
    session.close_endpoints();
    if (listener) listener->close();
    spare.close();
    session.buffer().close();
    parent.domain.close();
    talk_afresh(context);
  };
  for (const bool use_first : {false, true}) {
    if (use_first && !context.inherit) continue;
    for (const bool region_first : {false, true}) {
      session.arm(spare.slice());
      session.round_trip();
      session.arm();
      in_child([&] { close_everything(use_first, region_first); });
      session.converse();
    }
  }
}

void parent_closes_first(const Context& context) {
  std::optional<Client> parent(std::in_place, context);
  Child child([&](const Channel& channel) {
    channel.await();
    talk_as_child(context, parent->session);
  });
  parent.reset();
  child.channel().notify();
  child.join("child", child_deadline());
}

void close_on_exec(const Context& context) {
  const std::vector<int> before = open_descriptors();
  const auto check_descriptors = [&] {
    for (const int fd : open_descriptors()) {
      const bool leaks = (fcntl(fd, F_GETFD) & FD_CLOEXEC) == 0;
      if (leaks && std::ranges::count(before, fd) == 0) fail("exec would keep " + descriptor_target(fd));
    }
  };
  Client parent(context, {.wait = FI_WAIT_FD});
  std::optional<Listener> listener;
  if (parent.domain.type() == FI_EP_MSG) listener.emplace(parent.domain);
  parent.session.converse();
  check_descriptors();
  in_child([&] {
    check_descriptors();
    talk_as_child(context, parent.session);
    check_descriptors();
  });
}

[[noreturn]] void idle_until_killed() {
  while (true) pause();
}

// Forks a child that never calls libfabric, and then waits to be killed. The runner ends that child.
[[noreturn]] void idle_beside_a_child(const Channel& observer) {
  const Child idle([](const Channel& channel) {
    channel.notify();
    idle_until_killed();
  });
  idle.channel().await();
  observer.notify();
  idle_until_killed();
}

void await_free_port(const Context& context, const Address& address) {
  const Info info = get_info(context.options);
  require(info->src_addrlen == address.size, "the source address has an unexpected length");
  std::memcpy(info->src_addr, address.bytes, address.size);
  for (Deadline deadline;; deadline.pause("the dead parent's port to be free")) {
    try {
      const Domain domain(duplicate(*info));
      const Address bound = domain.type() == FI_EP_MSG ? Listener(domain).name() : Endpoint(domain).name();
      require(bound == address, "a new endpoint did not take the address that it was given");
      return;
    } catch (const Failure& failure) {
      // A layered provider tries the address in an fi_getinfo of its own.
      const int code = failure.code();
      if (code != FI_EADDRINUSE && code != FI_EADDRNOTAVAIL && code != FI_ENODATA) throw;
    }
  }
}

void parent_dies_connected(const Context& context) {
  Child parent([&](const Channel& channel) {
    const Domain domain(context.options);
    const Listener listener(domain);
    channel.send(listener.name());
    const Endpoint accepted = listener.accept();
    idle_beside_a_child(channel);
  });
  const Domain domain(context.options);
  const auto address = parent.channel().receive<Address>();
  Endpoint connection = connect_to(domain, address);
  parent.channel().await();
  parent.kill();
  connection.expect_event(FI_SHUTDOWN, "the dead parent's connection to end");
  await_free_port(context, address);
}

void parent_dies_bound(const Context& context) {
  Child parent([&](const Channel& channel) {
    Client client(context);
    channel.send(client.session.endpoint().name());
    idle_beside_a_child(channel);
  });
  const auto address = parent.channel().receive<Address>();
  parent.channel().await();
  parent.kill();
  await_free_port(context, address);
}

void parent_dies(const Context& context) {
  if (context.options.type == FI_EP_MSG) {
    parent_dies_connected(context);
  } else {
    parent_dies_bound(context);
  }
}

// Two endpoints that have talked, and a region: some of every resource that is counted.
struct Holdings {
  explicit Holdings(const Context& context)
      : domain(context.options), buffer(domain, message_size), pair(domain, with_srx(context)) {
    exchange(pair.client(), pair.server(), message_size, 1);
  }

  Domain domain;
  Buffer buffer;
  Pair pair;
};

std::string first_count(const Context& context) {
  if (!context.exclusive) throw Skip("it needs --exclusive, on a host where nothing else uses RDMA");
  std::string counts = rdma_resources();
  if (counts.empty()) throw Skip("`rdma resource show` lists no device");
  return counts;
}

void kill_and_count(Child& victim, const std::string& start) {
  if (!victim.channel().readable(child_deadline().milliseconds_left()) || victim.finished()) victim.join();
  victim.channel().await();
  require(rdma_resources() != start, "the process holds nothing that the kernel counts");
  victim.kill();
  const Deadline deadline;
  for (std::string now; (now = rdma_resources()) != start;) {
    if (deadline.expired())
      fail(std::string("the counts began at").append(start).append(" and stay at").append(now));
  }
}

void count_after_killed_child(const Context& context) {
  first_count(context);
  Holdings parent(context);
  // A fork may empty the parent's registration cache, so count after one.
  in_child([] {});
  const std::string start = rdma_resources();
  Child child([&](const Channel& channel) {
    const Holdings own(context);
    if (context.inherit) parent.pair.client().progress();
    channel.notify();
    idle_until_killed();
  });
  kill_and_count(child, start);
  exchange(parent.pair.client(), parent.pair.server(), message_size, 2);
}

void count_after_dead_parent(const Context& context) {
  const std::string start = first_count(context);
  Child parent([&](const Channel& channel) {
    const Holdings own(context);
    idle_beside_a_child(channel);
  });
  kill_and_count(parent, start);
}

constexpr Case cases[] = {
    {"release/child-closes", on_any, close_inherited,
     "children close all that they inherited, used and unused, in different orders"},
    {"release/parent-closes", on_any, parent_closes_first,
     "the parent closes everything before the child's first call"},
    {"release/close-on-exec", on_any, close_on_exec,
     "every descriptor is close-on-exec, in the parent and in a child"},
    {"release/parent-dies", on_reliable, parent_dies,
     "an idle child keeps neither its dead parent's port nor its connections"},
    {"release/count-killed-child", on_any | alone, count_after_killed_child,
     "the kernel's qp, cq, mr and cm_id counts return to their start when a child is killed"},
    {"release/count-dead-parent", on_any | alone, count_after_dead_parent,
     "those counts return to their start when a parent dies beside an idle child"},
};

}  // namespace

std::span<const Case> release_cases() {
  return cases;
}

}  // namespace fabtests::fork_suite
