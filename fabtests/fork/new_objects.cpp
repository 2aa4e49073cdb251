// SPDX-License-Identifier: BSD-2-Clause
// A child opens objects of its own, beside a parent that has some open.
#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <list>

#include "fabtests/fork/session.hpp"

namespace fabtests::fork_suite {
namespace {

void four_children(const Context& context) {
  Client parent(context, with_srx(context));
  std::list<Child> children;
  for (int i = 0; i < 4; ++i) {
    children.emplace_back([&](const Channel&) {
      Client own(context, with_srx(context));
      own.session.converse();
    });
    parent.session.round_trip();
  }
  const Deadline deadline = child_deadline();
  for (Child& child : children) {
    while (!child.finished() && !deadline.expired()) parent.session.round_trip();
    child.join("child", deadline);
  }
  parent.session.converse();
}

void on_inherited_fabric(const Context& context) {
  Client parent(context);
  in_child([&] {
    const Domain domain(duplicate(parent.domain.info()), parent.domain.fabric());
    Session(context, domain, with_srx(context)).converse();
  });
  parent.session.converse();
}

void on_inherited_domain(const Context& context) {
  Client parent(context, with_srx(context));
  in_child([&] { Session(context, parent.domain, with_srx(context)).converse(); });
  parent.session.converse();
}

void child_listens(const Context& context) {
  Client parent(context);
  const Listener listener(parent.domain);
  in_child([&] {
    Pair pair(parent.domain);
    exchange(pair.client(), pair.server(), largest_message(parent.domain), 1);
  });
  parent.session.converse();
}

void child_calls_exit(const Context& context) {
  Client parent(context);
  parent.session.arm();
  in_child([] { std::exit(0); });
  parent.session.converse();
  in_child([&] {
    const Client own(context);
    std::exit(0);
  });
  parent.session.converse();
}

// Another library's child handler, which rebuilds its connections as DAOS's interception library does.
struct ForeignLibrary {
  const Context* context = nullptr;
  const Domain* domain = nullptr;
  bool ran = false;
  char failure[256] = {};
} foreign;

void foreign_child_handler() {
  foreign.ran = true;
  try {
    talk_afresh(*foreign.context);
    Session(*foreign.context, *foreign.domain, with_srx(*foreign.context)).converse();
  } catch (const std::exception& error) {
    std::snprintf(foreign.failure, sizeof foreign.failure, "in the handler: %s", error.what());
  }
}

void register_foreign_handler() {
  check(-pthread_atfork(nullptr, nullptr, foreign_child_handler), "pthread_atfork");
}

void fork_with_foreign_handler(const Context& context, Client& parent) {
  foreign.context = &context;
  foreign.domain = &parent.domain;
  parent.session.arm();
  in_child([&] {
    require(foreign.ran, "the handler did not run");
    require(foreign.failure[0] == '\0', foreign.failure);
    talk_as_child(context, parent.session);
  });
  parent.session.converse();
}

// Child handlers run in the order of their registration.
void handler_before_ours(const Context& context) {
  register_foreign_handler();
  Client parent(context, with_srx(context));
  fork_with_foreign_handler(context, parent);
}

void handler_after_ours(const Context& context) {
  Client parent(context, with_srx(context));
  register_foreign_handler();
  fork_with_foreign_handler(context, parent);
}

constexpr Case cases[] = {
    {"new/four-children", on_any, four_children,
     "four children each open an endpoint (MSG: and an SRQ) while the parent's traffic goes on"},
    {"new/on-inherited-fabric", on_any, on_inherited_fabric,
     "a child opens a domain on the inherited fabric"},
    {"new/on-inherited-domain", on_any, on_inherited_domain,
     "a child opens an endpoint on the inherited domain"},
    {"new/listener", on_msg, child_listens, "a child listens and accepts on the inherited fabric"},
    {"new/child-calls-exit", on_any, child_calls_exit,
     "children call exit(), with and without objects of their own"},
    {"new/atfork-handler-first", on_any, handler_before_ours,
     "a pthread_atfork child handler that runs before the provider's opens endpoints"},
    {"new/atfork-handler-last", on_any, handler_after_ours,
     "a pthread_atfork child handler that runs after the provider's opens endpoints"},
};

}  // namespace

std::span<const Case> new_object_cases() {
  return cases;
}

}  // namespace fabtests::fork_suite
