// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "fabtests/common/connection.hpp"
#include "fabtests/common/process.hpp"
#include "fabtests/fork/case.hpp"
#include "fabtests/fork/protocol.hpp"

namespace fabtests::fork_suite {

// An endpoint that exchanges checked requests and replies with the server, one at a time.
// Slices given to it hold whole messages, and are cut to the largest that the server takes.
class Session {
 public:
  Session(const Context& context, const Domain& domain, const EndpointOptions& options = {});
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  Endpoint& endpoint() { return *endpoints_.back(); }
  Buffer& buffer() { return buffer_; }
  // The largest message, prefix included.
  size_t capacity() const { return capacity_; }
  // Known from the first reply on.
  RemoteSlice window() const { return window_; }

  // A small message each way. It uses the receive that is armed, if one is.
  void round_trip();
  void round_trip(Slice out, Slice in);
  // A small round trip, and then the largest.
  void converse();
  // Has the server read or write this process's memory.
  void ask(Request request, RemoteSlice memory, size_t size, uint64_t seed);

  // The steps of a round trip, for cases that fork between them.
  void arm();
  void arm(Slice in);
  void request();
  void collect();
  const Operation& reply() const { return reply_; }

  // In a child: makes the session usable again, holding the provider to its contract. A MSG session connects
  // anew through the inherited queues; any other simply goes on.
  void resume();
  // Throws if a close fails. The buffer stays registered.
  void close_endpoints();

 private:
  Slice fit(Slice message) const;
  void send(Slice out, Header header);

  const Context& context_;
  const Domain& domain_;
  size_t capacity_;
  Buffer buffer_;
  Slice in_;
  Operation reply_;
  bool armed_ = false;
  uint64_t seed_ = 0;
  RemoteSlice window_;
  // One for each generation of a MSG session.
  std::vector<std::unique_ptr<Endpoint>> endpoints_;
};

// A session on a fabric and domain of its own, which has already exchanged data.
struct Client {
  explicit Client(const Context& context, const EndpointOptions& options = {})
      : Client(context, get_info(context.options), options) {}
  Client(const Context& context, Info info, const EndpointOptions& options = {});

  Domain domain;
  Session session;
};

// Opens everything anew, exchanges data and closes it all.
void talk_afresh(const Context& context);
// What every child that does not exec must manage: talk through new objects, and through inherited ones.
void talk_as_child(const Context& context, Session& inherited);

// A shared receive context for MSG; the other types have no such object.
EndpointOptions with_srx(const Context& context);
// For buffers that are sent without being registered. Skips the case if the provider cannot do that.
Info get_info_without_local_mr(const Context& context);

// Outlasts a wait inside the child, so that the child's own account of a time-out is the one reported.
Deadline child_deadline();
// Runs the body in a child, and throws unless it succeeds.
void in_child(const std::function<void()>& body, const Child::Fork& fork_call = {});
// Makes progress for long enough that a message on its way would arrive.
void linger(Endpoint& first, Endpoint& second);

}  // namespace fabtests::fork_suite
