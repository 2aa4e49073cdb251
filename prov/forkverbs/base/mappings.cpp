// SPDX-License-Identifier: BSD-2-Clause
#include "base/mappings.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <utility>

#include "base/text.hpp"

namespace forkverbs {
namespace {

// procfs pads its columns.
std::string_view take_column(std::string_view& text) noexcept {
  const std::string_view column = take_field(text, ' ');
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  return column;
}

template <class Number>
bool parse_hex(std::string_view field, Number& number) noexcept {
  const auto [end, error] = std::from_chars(field.begin(), field.end(), number, 16);
  return error == std::errc{} && end == field.end();
}

}  // namespace

ProcLines::ProcLines(const char* path) noexcept : fd_{open(path, O_RDONLY | O_CLOEXEC)} {}

ProcLines::~ProcLines() {
  if (is_open()) close(fd_);
}

std::optional<std::string_view> ProcLines::next() noexcept {
  while (is_open()) {
    const size_t newline = unread_.find('\n');
    const bool whole = newline != std::string_view::npos;
    if (whole || unread_.size() == buffer_.size()) {
      const std::string_view line{unread_.data(), whole ? newline : unread_.size()};
      unread_.remove_prefix(line.size() + (whole ? 1 : 0));
      if (!std::exchange(in_long_line_, !whole)) return line;
      continue;
    }
    const size_t kept = unread_.size();
    if (kept > 0) std::memmove(buffer_.data(), unread_.data(), kept);
    const ssize_t count = TEMP_FAILURE_RETRY(read(fd_, buffer_.data() + kept, buffer_.size() - kept));
    if (count <= 0) break;
    unread_ = {buffer_.data(), kept + static_cast<size_t>(count)};
  }
  return std::nullopt;
}

std::optional<Mapping> parse_mapping(std::string_view line) noexcept {
  Mapping mapping;
  if (!parse_hex(take_field(line, '-'), mapping.start)) return std::nullopt;
  if (!parse_hex(take_column(line), mapping.end)) return std::nullopt;
  const std::string_view rights = take_column(line);
  if (rights.size() != 4) return std::nullopt;
  mapping.protection = (rights[0] == 'r' ? PROT_READ : 0) | (rights[1] == 'w' ? PROT_WRITE : 0) |
                       (rights[2] == 'x' ? PROT_EXEC : 0);
  mapping.shared = rights[3] == 's';
  if (!parse_hex(take_column(line), mapping.offset)) return std::nullopt;
  take_column(line);  // device
  take_column(line);  // inode
  mapping.path = line;
  return mapping;
}

bool is_accessible(const void* start, size_t length, int protection) noexcept {
  auto next = reinterpret_cast<uintptr_t>(start);
  ProcLines lines{"/proc/self/maps"};
  while (const auto line = lines.next()) {
    const auto mapping = parse_mapping(*line);
    if (!mapping || mapping->end <= next) continue;
    if (mapping->start > next || (mapping->protection & protection) != protection) return false;
    if (mapping->end - next >= length) return true;
    length -= mapping->end - next;
    next = mapping->end;
  }
  return false;
}

}  // namespace forkverbs
