// SPDX-License-Identifier: BSD-2-Clause
#include "test/mlx5/kernel.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <new>

#include "fabtests/common/failure.hpp"

namespace simulated_kernel {
namespace {

constexpr uint32_t capacity = 4096;

struct Table {
  std::atomic<uint32_t> count{0};
  Object objects[capacity];
};

Table* table = nullptr;

// A real kernel pins these addresses, and so notices a hole.
bool can_pin(uintptr_t address) {
  const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  return address == 0 || msync(reinterpret_cast<void*>(address / page * page), 1, MS_ASYNC) == 0;
}

}  // namespace

void boot() {
  void* memory = mmap(nullptr, sizeof(Table), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  fabtests::require(memory != MAP_FAILED, "no memory for the kernel's table");
  table = new (memory) Table;
}

std::span<Object> objects() {
  return {table->objects, std::min(table->count.load(), capacity)};
}

int create(Kind kind, uint32_t context, uint32_t& handle, uintptr_t buffer, uintptr_t doorbell) {
  if (!can_pin(buffer) || !can_pin(doorbell)) return EFAULT;
  handle = table->count++;
  if (handle >= capacity) return ENOMEM;
  table->objects[handle] = {kind, kind == Kind::context ? handle : context, getpid(), 0, buffer, doorbell};
  return 0;
}

int destroy(Kind kind, uint32_t context, uint32_t handle) {
  if (handle >= objects().size()) return ENOENT;
  Object& object = objects()[handle];
  if (object.kind != kind || object.context != context || object.destroyer != 0) return ENOENT;
  object.destroyer = getpid();
  return 0;
}

}  // namespace simulated_kernel
