// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <cstddef>
#include <string>
#include <vector>

// What the kernel says of this process and this host.
namespace fabtests::fork_suite {

// A "Name:  123 kB" line of a file such as /proc/self/status, in bytes; 0 if there is none.
size_t proc_bytes(const char* path, const char* name);
size_t pinned_bytes();
size_t mapping_count();
// The page size of the mapping that holds the address.
size_t page_size_at(const void* address);
std::vector<int> open_descriptors();
std::string descriptor_target(int fd);

// The default huge page size, or 0 unless that many such pages are free.
size_t free_huge_page_size(size_t count);

// The host's qp, cq, mr and cm_id counts from `rdma resource show`, as text; empty without that tool.
std::string rdma_resources();

}  // namespace fabtests::fork_suite
