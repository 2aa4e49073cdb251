// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <memory>
#include <string>

#include "fabtests/fork/server.hpp"

namespace fabtests::fork_suite {

// The server process that cases talk to: a child of this process, or of `host_peer` on another host.
// Neither of those parents calls libfabric, so every server starts as a program that has never forked.
class Peer {
 public:
  explicit Peer(const Options& options) : options_(options) {}
  Peer(const Options& options, const std::string& host, const std::string& port);

  // Starts the server unless it is running.
  const Greeting& start();
  void stop();

 private:
  Options options_;
  Channel remote_;
  std::unique_ptr<Child> local_;
  bool running_ = false;
  Greeting greeting_;
};

// Waits on a TCP port for one run of the suite, and keeps a server going for it until it ends.
void host_peer(const Options& options, const std::string& port);

}  // namespace fabtests::fork_suite
