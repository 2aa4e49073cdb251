// SPDX-License-Identifier: BSD-2-Clause
#include "test/mlx5/kernel/memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include <algorithm>
#include <atomic>
#include <cerrno>

namespace connectx {
namespace {

// The most that a ring's table takes.
constexpr uint32_t slot_count = 1U << 14;

// A ring moves data only between its buffers and a file. A pipe is the file that it never hands to a thread.
struct Pipe {
  Pipe() {
    checked(pipe2(ends, O_CLOEXEC | O_NONBLOCK), "pipe");
    fcntl(ends[1], F_SETPIPE_SZ, 256 << 10);
    capacity = static_cast<size_t>(checked(fcntl(ends[1], F_GETPIPE_SZ), "pipe"));
  }

  int ends[2];
  size_t capacity;
};

const Pipe& dma_pipe() {
  static const Pipe pipe;
  return pipe;
}

void* map_ring(int ring, size_t size, off_t offset) {
  void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, ring, offset);
  checked(mapped == MAP_FAILED ? -1 : 0, "mapping a ring");
  return mapped;
}

void expect_whole(long moved, size_t length) {
  if (moved >= 0) errno = EIO;
  checked(moved == static_cast<long>(length) ? 0 : -1, "DMA");
}

}  // namespace

PinTable::PinTable(Descriptor ring, const io_uring_params& parameters)
    : ring_(std::move(ring)),
      parameters_(parameters),
      rings_size_(std::max(parameters.sq_off.array + parameters.sq_entries * sizeof(uint32_t),
                           parameters.cq_off.cqes + parameters.cq_entries * sizeof(io_uring_cqe))) {
  io_uring_rsrc_register table{.nr = slot_count, .flags = IORING_RSRC_REGISTER_SPARSE};
  checked(syscall(SYS_io_uring_register, fd(), IORING_REGISTER_BUFFERS2, &table, sizeof table),
          "making a buffer table");
  rings_ = static_cast<std::byte*>(map_ring(fd(), rings_size_, IORING_OFF_SQ_RING));
  entry_ = static_cast<io_uring_sqe*>(map_ring(fd(), sizeof *entry_, IORING_OFF_SQES));
}

PinTable::~PinTable() {
  munmap(rings_, rings_size_);
  munmap(entry_, sizeof *entry_);
}

std::optional<uint32_t> PinTable::take_slot() {
  if (free_slots_.empty()) return slots_used_ < slot_count ? std::optional{slots_used_++} : std::nullopt;
  const uint32_t slot = free_slots_.back();
  free_slots_.pop_back();
  return slot;
}

void PinTable::release(uint32_t slot) {
  const iovec nothing{};
  io_uring_rsrc_update2 update{.offset = slot, .data = reinterpret_cast<uintptr_t>(&nothing), .nr = 1};
  syscall(SYS_io_uring_register, fd(), IORING_REGISTER_BUFFERS_UPDATE, &update, sizeof update);
  free_slots_.push_back(slot);
}

void PinTable::transfer(uint8_t opcode, int pipe, uint32_t slot, uint64_t address, size_t length) {
  const auto word = [&](uint32_t offset) {
    return std::atomic_ref{*reinterpret_cast<uint32_t*>(rings_ + offset)};
  };
  *entry_ = {};
  entry_->opcode = opcode;
  entry_->fd = pipe;
  entry_->addr = address;
  entry_->len = static_cast<uint32_t>(length);
  entry_->buf_index = static_cast<uint16_t>(slot);
  ++word(parameters_.sq_off.tail);
  const uint32_t head = word(parameters_.cq_off.head);
  while (word(parameters_.cq_off.tail) == head) {
    const long entered = syscall(SYS_io_uring_enter, fd(), 1, 1, IORING_ENTER_GETEVENTS, nullptr, 0);
    if (entered < 0 && errno != EINTR) checked(entered, "DMA");
  }
  const auto* completions = reinterpret_cast<const io_uring_cqe*>(rings_ + parameters_.cq_off.cqes);
  const int moved = completions[head % parameters_.cq_entries].res;
  ++word(parameters_.cq_off.head);
  errno = -moved;
  expect_whole(moved, length);
}

void PinTable::read(uint32_t slot, uint64_t address, Bytes into) {
  const Pipe& pipe = dma_pipe();
  for (size_t done = 0; done < into.size(); done += pipe.capacity) {
    const size_t length = std::min(pipe.capacity, into.size() - done);
    transfer(IORING_OP_WRITE_FIXED, pipe.ends[1], slot, address + done, length);
    expect_whole(::read(pipe.ends[0], &into[done], length), length);
  }
}

void PinTable::write(uint32_t slot, uint64_t address, ConstBytes from) {
  const Pipe& pipe = dma_pipe();
  for (size_t done = 0; done < from.size(); done += pipe.capacity) {
    const size_t length = std::min(pipe.capacity, from.size() - done);
    expect_whole(::write(pipe.ends[1], &from[done], length), length);
    transfer(IORING_OP_READ_FIXED, pipe.ends[0], slot, address + done, length);
  }
}

Process::Process(pid_t process, uint64_t program)
    : pid(process),
      image(program),
      memory(open(("/proc/" + std::to_string(pid) + "/mem").c_str(), O_RDWR | O_CLOEXEC)),
      pidfd(syscall(SYS_pidfd_open, pid, 0)) {}

bool Process::read(uint64_t address, Bytes into) const {
  return pread(memory.get(), into.data(), into.size(), static_cast<off_t>(address)) == std::ssize(into);
}

bool Process::write(uint64_t address, ConstBytes from) const {
  return pwrite(memory.get(), from.data(), from.size(), static_cast<off_t>(address)) == std::ssize(from);
}

Pages::Pages(std::shared_ptr<Process> process, uint64_t address, uint64_t length)
    : process_(std::move(process)), address_(address), length_(length) {
  if (process_->pins) slot_ = process_->pins->take_slot();
  process_->locked_bytes += locked_bytes();
}

Pages::~Pages() {
  give_up_slot();
  process_->locked_bytes -= locked_bytes();
}

uint64_t Pages::locked_bytes() const {
  const auto page = static_cast<uint64_t>(getpagesize());
  return (address_ % page + length_ + page - 1) / page * page;
}

void Pages::give_up_slot() {
  if (slot_) process_->pins->release(*std::exchange(slot_, std::nullopt));
}

// A NIC cannot fault. Without a pin, the pages that it would have reached are out of the program's sight.
void Pages::read(uint64_t offset, Bytes into) const {
  if (slot_) return process_->pins->read(*slot_, address_ + offset, into);
  if (!process_->read(address_ + offset, into)) std::ranges::fill(into, std::byte{});
}

void Pages::write(uint64_t offset, ConstBytes from) const {
  if (slot_) return process_->pins->write(*slot_, address_ + offset, from);
  process_->write(address_ + offset, from);
}

}  // namespace connectx
