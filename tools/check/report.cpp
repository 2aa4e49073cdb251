// SPDX-License-Identifier: BSD-2-Clause
#include "tools/check/report.hpp"

#include <algorithm>
#include <array>
#include <cstdio>

#include "config.h"

namespace diagnosis {
namespace {

// Findings quote the environment, which need not be UTF-8, so every other byte is escaped.
std::string quoted(const std::string& text) {
  std::string result = "\"";
  for (const unsigned char letter : text) {
    std::array<char, 8> escaped{static_cast<char>(letter)};
    if (letter < ' ' || letter > '~' || letter == '"' || letter == '\\') {
      std::snprintf(escaped.data(), escaped.size(), "\\u%04x", letter);
    }
    result += escaped.data();
  }
  return result + '"';
}

}  // namespace

const char* Report::name_of(Level level) {
  if (level == Level::ok) return "ok";
  return level == Level::note ? "note" : "problem";
}

size_t Report::problems() const {
  return static_cast<size_t>(std::count_if(lines_.begin(), lines_.end(),
                                           [](const Line& line) { return line.level == Level::problem; }));
}

void Report::print_text() const {
  for (const Line& line : lines_) {
    std::printf("%-8s %-16s %s\n", name_of(line.level), line.topic.c_str(), line.finding.c_str());
    if (!line.cure.empty()) std::printf("%-25s Cure: %s\n", "", line.cure.c_str());
  }
  if (problems() == 0) {
    std::puts("\nFork will work here.");
  } else {
    std::printf("\n%zu %s to cure.\n", problems(), problems() == 1 ? "problem" : "problems");
  }
}

void Report::print_json() const {
  std::printf("{\n  \"version\": \"%s\",\n  \"ok\": %s,\n  \"checks\": [", PACKAGE_VERSION,
              problems() == 0 ? "true" : "false");
  const char* separator = "";
  for (const Line& line : lines_) {
    std::printf("%s\n    {\"topic\": %s, \"level\": \"%s\", \"finding\": %s, \"cure\": %s}", separator,
                quoted(line.topic).c_str(), name_of(line.level), quoted(line.finding).c_str(),
                line.cure.empty() ? "null" : quoted(line.cure).c_str());
    separator = ",";
  }
  std::puts("\n  ]\n}");
}

}  // namespace diagnosis
