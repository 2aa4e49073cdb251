// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/fork/probes.hpp"

#include <dirent.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>

#include "fabtests/common/failure.hpp"

namespace fabtests::fork_suite {
namespace {

constexpr size_t kib = 1024;

using LineVisitor = std::function<void(const char*)>;

void visit_lines(FILE* file, const LineVisitor& visit) {
  char line[PATH_MAX + 256];
  while (std::fgets(line, sizeof line, file) != nullptr) visit(line);
}

void visit_lines(const char* path, const LineVisitor& visit) {
  FILE* file = std::fopen(path, "re");
  if (file == nullptr) fail(path, errno);
  visit_lines(file, visit);
  std::fclose(file);
}

// The number on a "name: number" line, or 0 on any other.
size_t field(const char* line, const char* name) {
  const size_t length = std::strlen(name);
  if (std::strncmp(line, name, length) != 0 || line[length] != ':') return 0;
  return std::strtoul(line + length + 1, nullptr, 10);
}

size_t proc_number(const char* path, const char* name) {
  size_t number = 0;
  visit_lines(path, [&](const char* line) { number += field(line, name); });
  return number;
}

}  // namespace

size_t proc_bytes(const char* path, const char* name) {
  return proc_number(path, name) * kib;
}

size_t pinned_bytes() {
  return proc_bytes("/proc/self/status", "VmPin");
}

size_t mapping_count() {
  size_t count = 0;
  visit_lines("/proc/self/maps", [&](const char*) { ++count; });
  return count;
}

size_t page_size_at(const void* address) {
  const auto wanted = reinterpret_cast<uintptr_t>(address);
  bool inside = false;
  size_t size = 0;
  visit_lines("/proc/self/smaps", [&](const char* line) {
    char* rest = nullptr;
    const uintptr_t start = std::strtoul(line, &rest, 16);
    if (*rest == '-') inside = start <= wanted && wanted < std::strtoul(rest + 1, nullptr, 16);
    if (inside) size += field(line, "KernelPageSize") * kib;
  });
  return size;
}

std::vector<int> open_descriptors() {
  DIR* directory = opendir("/proc/self/fd");
  if (directory == nullptr) fail("/proc/self/fd", errno);
  std::vector<int> fds;
  while (const dirent* entry = readdir(directory)) {
    const auto fd = static_cast<int>(std::strtol(entry->d_name, nullptr, 10));
    if (entry->d_name[0] != '.' && fd != dirfd(directory)) fds.push_back(fd);
  }
  closedir(directory);
  return fds;
}

std::string descriptor_target(int fd) {
  char target[PATH_MAX];
  const ssize_t length = readlink(("/proc/self/fd/" + std::to_string(fd)).c_str(), target, sizeof target);
  return length > 0 ? std::string(target, length) : "nothing";
}

size_t free_huge_page_size(size_t count) {
  const char* path = "/proc/meminfo";
  const bool enough = proc_number(path, "HugePages_Free") >= proc_number(path, "HugePages_Rsvd") + count;
  return enough ? proc_bytes(path, "Hugepagesize") : 0;
}

std::string rdma_resources() {
  FILE* output = popen("PATH=$PATH:/usr/sbin:/sbin exec rdma resource show 2>/dev/null", "re");
  if (output == nullptr) fail("popen", errno);
  std::string counts;
  visit_lines(output, [&](const char* line) {
    for (const char* kind : {" qp ", " cq ", " mr ", " cm_id "}) {
      const char* found = std::strstr(line, kind);
      if (found != nullptr)
        counts += kind + std::to_string(std::strtoul(found + std::strlen(kind), nullptr, 10));
    }
  });
  pclose(output);
  return counts;
}

}  // namespace fabtests::fork_suite
