// SPDX-License-Identifier: BSD-2-Clause
// A program's memory, as the kernel and the NIC reach it.
#pragma once

#include <sys/types.h>

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "test/mlx5/fabric.hpp"

namespace connectx {

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

template <class T>
Bytes bytes_of(T& value) {
  return std::as_writable_bytes(std::span{&value, 1});
}

template <class T>
ConstBytes const_bytes_of(const T& value) {
  return std::as_bytes(std::span{&value, 1});
}

// An io_uring that a program created. Its buffer table pins pages as RDMA does, with FOLL_LONGTERM, and its
// fixed reads and writes reach those very pages, whatever the program has mapped since.
class PinTable {
 public:
  PinTable(Descriptor ring, const io_uring_params& parameters);
  PinTable(const PinTable&) = delete;
  ~PinTable();

  int fd() const { return ring_.get(); }
  std::optional<uint32_t> take_slot();
  void release(uint32_t slot);
  void read(uint32_t slot, uint64_t address, Bytes into);
  void write(uint32_t slot, uint64_t address, ConstBytes from);

 private:
  void transfer(uint8_t opcode, int pipe, uint32_t slot, uint64_t address, size_t length);

  Descriptor ring_;
  io_uring_params parameters_;
  size_t rings_size_;
  std::byte* rings_;
  io_uring_sqe* entry_;
  uint32_t slots_used_ = 0;
  std::vector<uint32_t> free_slots_;
};

class Pages;

// One program in one process.
struct Process {
  Process(pid_t process, uint64_t program);

  // These follow the process's present mappings, and return false at a hole.
  bool read(uint64_t address, Bytes into) const;
  bool write(uint64_t address, ConstBytes from) const;

  pid_t pid;
  uint64_t image;
  Descriptor memory;
  // Readable once the process has ended.
  Descriptor pidfd;
  bool was_asked_for_ring = false;
  std::optional<PinTable> pins;
  uint64_t locked_bytes = 0;
  // What each unfinished call has pinned so far.
  std::map<uint64_t, std::vector<std::shared_ptr<Pages>>> calls;
};

// A range that the NIC may reach. Where it cannot be pinned, the NIC follows the addresses instead.
class Pages {
 public:
  Pages(std::shared_ptr<Process> process, uint64_t address, uint64_t length);
  Pages(const Pages&) = delete;
  ~Pages();

  const Process& process() const { return *process_; }
  uint64_t address() const { return address_; }
  uint64_t length() const { return length_; }
  std::optional<uint32_t> slot() const { return slot_; }
  void give_up_slot();

  void read(uint64_t offset, Bytes into) const;
  void write(uint64_t offset, ConstBytes from) const;

 private:
  uint64_t locked_bytes() const;

  std::shared_ptr<Process> process_;
  uint64_t address_;
  uint64_t length_;
  std::optional<uint32_t> slot_;
};

}  // namespace connectx
