// SPDX-License-Identifier: BSD-2-Clause
#include "memory/address_space.hpp"

#include <sys/mman.h>

#include <charconv>

namespace forkverbs::memory {
namespace {

size_t first_number(std::string_view text, size_t fallback) noexcept {
  text.remove_prefix(std::min(text.find_first_of("0123456789"), text.size()));
  std::from_chars(text.begin(), text.end(), fallback);
  return fallback;
}

bool mentions(std::string_view line, std::string_view word) noexcept {
  return line.find(word) != std::string_view::npos;
}

}  // namespace

std::optional<MappingDetails> MappingReader::next() noexcept {
  constexpr size_t kibibyte = 1024;
  const auto heading = lines_.next();
  const auto mapping = heading ? parse_mapping(*heading) : std::nullopt;
  if (!mapping) return std::nullopt;
  MappingDetails details{
      {mapping->start, mapping->end}, mapping->protection, mapping->shared, base_page_size()};
  while (const auto line = lines_.next()) {
    if (line->starts_with("KernelPageSize:")) {
      details.page_size = std::max(details.page_size, first_number(*line, 0) * kibibyte);
    } else if (line->starts_with("VmFlags:")) {
      details.withheld = mentions(*line, " dc");
      details.watched = mentions(*line, " uw");
      return details;
    }
  }
  return std::nullopt;
}

Range round_to_own_pages(Range range) noexcept {
  Range rounded = range;
  MappingReader reader;
  while (const auto mapping = reader.next()) {
    if (mapping->range.contains(range.start)) rounded.start = range.rounded_out(mapping->page_size).start;
    if (mapping->range.contains(range.end - 1)) rounded.end = range.rounded_out(mapping->page_size).end;
    if (mapping->range.end >= range.end) break;
  }
  return rounded;
}

bool is_fully_mapped(Range pages) noexcept {
  // MS_ASYNC does nothing but check the range.
  return msync(pages.data(), pages.size(), MS_ASYNC) == 0;
}

size_t max_map_count() noexcept {
  constexpr size_t kernel_default = 65530;
  ProcLines lines{"/proc/sys/vm/max_map_count"};
  return first_number(lines.next().value_or(""), kernel_default);
}

size_t count_mappings() noexcept {
  size_t count = 0;
  for (ProcLines lines{"/proc/self/maps"}; lines.next();) ++count;
  return count;
}

}  // namespace forkverbs::memory
