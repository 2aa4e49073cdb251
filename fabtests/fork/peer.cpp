// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/fork/peer.hpp"

#include <netdb.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "fabtests/common/failure.hpp"

namespace fabtests::fork_suite {
namespace {

constexpr double start_up_seconds = 60;
constexpr useconds_t redial_interval = 100'000;

using AddressList = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

AddressList resolve(const std::string& host, const std::string& port, int flags) {
  addrinfo hints{};
  hints.ai_flags = flags;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const int result = getaddrinfo(host.empty() ? nullptr : host.c_str(), port.c_str(), &hints, &found);
  if (result != 0) fail(host + ": " + gai_strerror(result));
  return {found, freeaddrinfo};
}

Channel open_socket(const addrinfo& address) {
  return Channel(
      static_cast<int>(check_errno(socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket")));
}

Channel dial(const std::string& host, const std::string& port) {
  const AddressList address = resolve(host, port, 0);
  for (const Deadline deadline;; usleep(redial_interval)) {
    Channel channel = open_socket(*address);
    if (connect(channel.fd(), address->ai_addr, address->ai_addrlen) == 0) return channel;
    const int error = errno;
    if (deadline.expired())
      fail(std::string("no --server at ").append(host).append(" port ").append(port), error);
  }
}

Channel answer(const std::string& host, const std::string& port) {
  const AddressList address = resolve(host, port, AI_PASSIVE);
  const Channel listener = open_socket(*address);
  const int on = 1;
  check_errno(setsockopt(listener.fd(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on), "setsockopt");
  check_errno(bind(listener.fd(), address->ai_addr, address->ai_addrlen), "bind");
  check_errno(listen(listener.fd(), 1), "listen");
  return Channel(
      static_cast<int>(check_errno(accept4(listener.fd(), nullptr, nullptr, SOCK_CLOEXEC), "accept")));
}

template <size_t Size>
void terminate(char (&text)[Size]) {
  text[Size - 1] = '\0';
}

}  // namespace

Peer::Peer(const Options& options, const std::string& host, const std::string& port)
    : options_(options), remote_(dial(host, port)) {}

const Greeting& Peer::start() {
  if (running_ && !(local_ && local_->finished())) return greeting_;
  if (remote_.fd() >= 0) {
    remote_.notify();
  } else {
    local_ = std::make_unique<Child>([&](const Channel& channel) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      serve(options_, channel);
    });
  }
  greeting_ = (local_ ? local_->channel() : remote_).receive<Greeting>(Deadline(start_up_seconds));
  terminate(greeting_.provider);
  terminate(greeting_.domain);
  terminate(greeting_.error);
  running_ = true;
  return greeting_;
}

void Peer::stop() {
  local_.reset();
  running_ = false;
}

void host_peer(const Options& options, const std::string& port) {
  const Channel suite = answer(options.source, port);
  Peer peer(options);
  // Each byte asks for a new server.
  for (char request = 0; read(suite.fd(), &request, 1) == 1;) {
    peer.stop();
    const Greeting& greeting = peer.start();
    suite.send(greeting);
    require(greeting.error[0] == '\0', greeting.error);
  }
}

}  // namespace fabtests::fork_suite
