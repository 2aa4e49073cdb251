// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <strings.h>

#include <charconv>
#include <cstdint>
#include <optional>
#include <string_view>

namespace forkverbs {

// Removes and returns what comes before the first `separator`, or everything if there is none.
inline std::string_view take_field(std::string_view& text, char separator) noexcept {
  const size_t end = text.find(separator);
  const std::string_view field = text.substr(0, end);
  text.remove_prefix(end == std::string_view::npos ? text.size() : end + 1);
  return field;
}

inline bool starts_with_any_case(std::string_view text, std::string_view prefix) noexcept {
  return text.size() >= prefix.size() && strncasecmp(text.data(), prefix.data(), prefix.size()) == 0;
}

inline bool equal_in_any_case(std::string_view left, std::string_view right) noexcept {
  return left.size() == right.size() && starts_with_any_case(left, right);
}

// As the fi_*_strerror calls do: a copy in the caller's buffer, if there is one.
inline const char* hand_over_text(const char* text, char* buffer, size_t length) noexcept {
  if (buffer == nullptr || length == 0) return text;
  buffer[std::string_view{text}.copy(buffer, length - 1)] = '\0';
  return buffer;
}

// The whole of `text` as an unsigned number, which is hexadecimal after "0x".
template <class Number>
std::optional<Number> parse_number(std::string_view text, int base = 10) noexcept {
  if (text.size() > 2 && starts_with_any_case(text, "0x")) {
    text.remove_prefix(2);
    base = 16;
  }
  Number value = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value, base);
  if (error != std::errc{} || stop != end) return std::nullopt;
  return value;
}

}  // namespace forkverbs
