// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "fabtests/fork/session.hpp"

// Checks of memory across a fork, which other cases repeat under other conditions.
namespace fabtests::fork_suite {

// Registers an unaligned heap buffer; a child checks it and its neighbours, frees them and allocates more.
void check_heap_across_fork(Client& parent);

// Forks, and while the child lives, sends from the region and receives into it. Each process must see its own
// data. The two messages are at the region's two ends.
void check_region_across_fork(Session& session, const Region& region);

// Skips the case unless that many huge pages are free.
size_t require_huge_pages(size_t count);

}  // namespace fabtests::fork_suite
