// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/common/process.hpp"

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>

#include "fabtests/common/failure.hpp"

namespace fabtests {
namespace {

constexpr size_t message_size = 1024;
constexpr useconds_t reaping_interval = 2000;

[[noreturn]] void run_body(const Child::Body& body, const Channel& channel, char* message) {
  int status = 0;
  try {
    body(channel);
  } catch (const std::exception& error) {
    std::snprintf(message, message_size, "%s", error.what());
    status = 1;
  }
  std::fflush(stdout);
  _exit(status);
}

}  // namespace

std::pair<Channel, Channel> Channel::make_pair() {
  int fds[2];
  check_errno(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, fds), "socketpair");
  return {Channel(fds[0]), Channel(fds[1])};
}

Channel& Channel::operator=(Channel&& other) noexcept {
  std::swap(fd_, other.fd_);
  return *this;
}

void Channel::close() {
  if (fd_ >= 0) ::close(std::exchange(fd_, -1));
}

bool Channel::readable(int timeout_ms) const {
  pollfd entry{fd_, POLLIN, 0};
  return poll(&entry, 1, timeout_ms) > 0;
}

void Channel::send_bytes(const void* data, size_t size) const {
  for (size_t sent = 0; sent < size;) {
    const ssize_t count = ::send(fd_, static_cast<const char*>(data) + sent, size - sent, MSG_NOSIGNAL);
    if (count < 0 && errno == EINTR) continue;
    sent += check_errno(count, "writing to the other process");
  }
}

void Channel::receive_bytes(void* data, size_t size, Deadline deadline) const {
  for (size_t received = 0; received < size;) {
    while (!readable(deadline.milliseconds_left())) deadline.pause("the other process");
    const ssize_t count = read(fd_, static_cast<char*>(data) + received, size - received);
    require(count > 0, "the other process has gone");
    received += count;
  }
}

std::string Outcome::describe() const {
  if (kind == Kind::timed_out) return "hung";
  if (kind == Kind::signalled) return std::string("crashed (") + strsignal(code) + ")";
  if (!message.empty()) return message;
  return code == 0 ? "ok" : "exited with status " + std::to_string(code);
}

Child::Child(const Body& body, const Fork& fork_call) : owner_(getpid()) {
  auto [ours, theirs] = Channel::make_pair();
  void* page = mmap(nullptr, message_size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) fail("mmap", errno);
  message_ = static_cast<char*>(page);

  // Or both processes would print what is buffered.
  std::fflush(stdout);
  pid_ = fork_call ? fork_call() : fork();
  if (pid_ < 0) {
    const int error = errno;
    munmap(message_, message_size);
    fail("fork", error);
  }
  if (pid_ == 0) {
    ours.close();
    run_body(body, theirs, message_);
  }
  channel_ = std::move(ours);
}

Child::~Child() {
  if (getpid() == owner_) kill();
  munmap(message_, message_size);
}

bool Child::finished() {
  reaped_ = reaped_ || waitpid(pid_, &status_, WNOHANG) == pid_;
  return reaped_;
}

Outcome Child::wait(Deadline deadline) {
  while (!finished()) {
    if (deadline.expired()) {
      kill();
      return {Outcome::Kind::timed_out, 0, {}};
    }
    usleep(reaping_interval);
  }
  if (WIFSIGNALED(status_)) return {Outcome::Kind::signalled, WTERMSIG(status_), {}};
  return {Outcome::Kind::exited, WEXITSTATUS(status_), message_};
}

void Child::join(const char* who, Deadline deadline) {
  const Outcome outcome = wait(deadline);
  if (!outcome.ok()) fail(std::string(who) + ": " + outcome.describe());
}

void Child::kill() {
  if (reaped_) return;
  ::kill(pid_, SIGKILL);
  while (waitpid(pid_, &status_, 0) < 0 && errno == EINTR) {
  }
  reaped_ = true;
}

Outcome run_in_child(const std::function<void()>& body, Deadline deadline) {
  return Child([&](const Channel&) { body(); }).wait(deadline);
}

}  // namespace fabtests
