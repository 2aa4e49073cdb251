// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <span>

// Stands in for the kernel behind an unmodified libmlx5 and librdmacm. Objects can be created and destroyed,
// but nothing is ever sent. Like a real kernel's, its table is shared by a parent and its children.
namespace simulated_kernel {

enum class Kind { context, uar, pd, mr, cq, srq, qp, cm_id };

struct Object {
  Kind kind;
  // The handle of the open device file that it belongs to.
  uint32_t context;
  pid_t creator;
  // Zero while it lives.
  pid_t destroyer;
  // Where the driver said that the queue and its doorbell record are.
  uintptr_t buffer;
  uintptr_t doorbell;
};

// Call it before the first fork.
void boot();

// Every object so far, oldest first. A handle is an index.
std::span<Object> objects();

// The rest is for the simulation itself. Each returns zero or an error number.
int create(Kind kind, uint32_t context, uint32_t& handle, uintptr_t buffer = 0, uintptr_t doorbell = 0);
int destroy(Kind kind, uint32_t context, uint32_t handle);

int verbs_ioctl(uint32_t context, void* request);
int cm_write(uint32_t channel, const void* request);

// As the sysfs files say.
inline constexpr uint64_t node_guid = 0x0200000000000001;

}  // namespace simulated_kernel
