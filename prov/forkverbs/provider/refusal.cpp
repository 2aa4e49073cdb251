// SPDX-License-Identifier: BSD-2-Clause
#include "provider/refusal.hpp"

#include <array>
#include <cstdarg>
#include <cstdio>

namespace forkverbs::provider {

std::string formatted(const char* format, ...) {
  std::array<char, 1024> text{};
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text.data(), text.size(), format, arguments);
  va_end(arguments);
  return text.data();
}

}  // namespace forkverbs::provider
