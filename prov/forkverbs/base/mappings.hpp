// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace forkverbs {

// One line of /proc/self/maps.
struct Mapping {
  uintptr_t start = 0;
  uintptr_t end = 0;
  int protection = 0;
  bool shared = false;
  uint64_t offset = 0;
  // Valid until the next line is read.
  std::string_view path;
};

// Reads a procfs file by lines, without touching the heap, so that a fork handler may use it.
class ProcLines {
 public:
  explicit ProcLines(const char* path) noexcept;
  ProcLines(const ProcLines&) = delete;
  ProcLines& operator=(const ProcLines&) = delete;
  ~ProcLines();

  bool is_open() const noexcept { return fd_ >= 0; }

  // A line longer than the buffer is cut short.
  std::optional<std::string_view> next() noexcept;

 private:
  int fd_;
  std::array<char, 4096> buffer_;
  std::string_view unread_;
  bool in_long_line_ = false;
};

// Nothing for a line that does not describe a mapping, as most in /proc/self/smaps do not.
std::optional<Mapping> parse_mapping(std::string_view line) noexcept;

// Whether every byte is mapped with at least this protection. Slow, and false without /proc.
bool is_accessible(const void* start, size_t length, int protection) noexcept;

}  // namespace forkverbs
