// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <cstddef>

// The program that links this stands in for malloc and for rdma-core's entry points, in every library.
namespace faults {

enum class Calls { allocations, rdma_core };

// False for allocations under a sanitizer, which has its own malloc.
bool can_fail(Calls calls);
// Counted from one.
void fail_nth(Calls calls, size_t n);
// The nth allocation, and every one after it.
void fail_allocations_from(size_t n);
// Returns whether a call was failed.
bool stop_failing();

long live_allocations();

}  // namespace faults
