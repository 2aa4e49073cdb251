// SPDX-License-Identifier: BSD-2-Clause
// Open files, and the system calls that programs make on them.
#pragma once

#include <memory>
#include <string>

#include "test/mlx5/kernel/memory.hpp"

namespace connectx {

// A completion channel, or a context's file of asynchronous events. The program reads the other end of a
// pipe.
class EventFile {
 public:
  EventFile(Descriptor pipe, int number) : pipe_(std::move(pipe)), number_(number) {}

  // The descriptor that the program has.
  int number() const { return number_; }
  bool is_at(pid_t process, int fd) const;
  bool is_closed() const;
  void push(ConstBytes event) const;
  // Takes back the unread events of an object, whose first eight bytes name it. Returns how many there were.
  uint32_t withdraw(uint64_t object, size_t event_size) const;

 private:
  Descriptor pipe_;
  int number_;
};

// The process that is making a system call. The methods that need its help throw the Reply that asks for it,
// and the command then runs again from its start. So a command calls them before it changes anything.
class Caller {
 public:
  Caller(std::shared_ptr<Process> process, const Request& request);

  const Process& process() const { return *process_; }
  pid_t pid() const { return process_->pid; }
  const Request& request() const { return request_; }

  void copy_in(uint64_t address, Bytes into) const { require(process_->read(address, into), EFAULT); }
  void copy_out(uint64_t address, ConstBytes from) const { require(process_->write(address, from), EFAULT); }

  std::shared_ptr<Pages> pin(uint64_t address, uint64_t length, bool writable);
  std::shared_ptr<EventFile> open_event_file();

 private:
  void adopt_ring();
  void check_locked_limit() const;

  std::shared_ptr<Process> process_;
  const Request& request_;
};

// Destroyed when the last descriptor for it closes, in whichever process.
class DeviceFile {
 public:
  DeviceFile(Descriptor socket, pid_t opener) : socket_(std::move(socket)), opener_(opener) {}
  virtual ~DeviceFile() = default;

  int socket() const { return socket_.get(); }
  pid_t opener() const { return opener_; }
  // Throws Refusal.
  virtual void serve(Caller& caller) = 0;
  // True once each time that the file should stop being readable.
  virtual bool stops_being_readable() { return false; }

 private:
  Descriptor socket_;
  pid_t opener_;
};

// Says how many ranges were not pinned for want of the host's support, and why. Empty if there were none.
std::string describe_unpinned();

}  // namespace connectx
