// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <functional>
#include <string>
#include <type_traits>
#include <utility>

#include "fabtests/common/deadline.hpp"

namespace fabtests {

// One end of a stream between two processes, for addresses, keys and turn-taking.
class Channel {
 public:
  static std::pair<Channel, Channel> make_pair();

  explicit Channel(int fd = -1) : fd_(fd) {}
  Channel(Channel&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Channel& operator=(Channel&& other) noexcept;
  ~Channel() { close(); }

  int fd() const { return fd_; }
  void close();
  // True if a receive would not wait.
  bool readable(int timeout_ms = 0) const;

  void send_bytes(const void* data, size_t size) const;
  // Throws if the other end has gone, or stays silent past the deadline.
  void receive_bytes(void* data, size_t size, Deadline deadline = {}) const;

  template <class T>
  void send(const T& value) const {
    static_assert(std::is_trivially_copyable_v<T>);
    send_bytes(&value, sizeof value);
  }
  template <class T>
  T receive(Deadline deadline = {}) const {
    static_assert(std::is_trivially_copyable_v<T>);
    T value{};
    receive_bytes(&value, sizeof value, deadline);
    return value;
  }
  void notify() const { send('!'); }
  void await(Deadline deadline = {}) const { receive<char>(deadline); }

 private:
  int fd_;
};

// How a child ended.
struct Outcome {
  enum class Kind { exited, signalled, timed_out };

  Kind kind = Kind::exited;
  // The exit status or the signal.
  int code = 0;
  // What the child threw, if it did.
  std::string message;

  bool ok() const { return kind == Kind::exited && code == 0; }
  // "ok", the message, "crashed (Segmentation fault)", "hung" or "exited with status 3".
  std::string describe() const;
};

// Runs a function in a forked child, which then calls _exit: 0 if it returned, 1 if it threw.
// A child that was not waited for is killed with its owner.
class Child {
 public:
  // The argument is the child's end of channel().
  using Body = std::function<void(const Channel&)>;
  using Fork = std::function<pid_t()>;

  // `fork_call` stands in for fork().
  explicit Child(const Body& body, const Fork& fork_call = {});
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  pid_t pid() const { return pid_; }
  const Channel& channel() const { return channel_; }

  // Does not wait.
  bool finished();
  // Kills the child at the deadline.
  Outcome wait(Deadline deadline = {});
  // Waits, and throws "who: <outcome>" unless the child succeeded.
  void join(const char* who = "child", Deadline deadline = {});
  // SIGKILL, and waits.
  void kill();

 private:
  pid_t owner_;
  pid_t pid_ = -1;
  Channel channel_;
  // Shared memory, which still works in a child that has closed its descriptors.
  char* message_;
  bool reaped_ = false;
  int status_ = 0;
};

Outcome run_in_child(const std::function<void()>& body, Deadline deadline = {});

}  // namespace fabtests
