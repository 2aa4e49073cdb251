// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <string>
#include <vector>

namespace diagnosis {

// What the checks found, in order.
class Report {
 public:
  void ok(std::string topic, std::string finding) {
    add(Level::ok, std::move(topic), std::move(finding), {});
  }

  // Fork works all the same.
  void note(std::string topic, std::string finding, std::string cure) {
    add(Level::note, std::move(topic), std::move(finding), std::move(cure));
  }

  void problem(std::string topic, std::string finding, std::string cure) {
    add(Level::problem, std::move(topic), std::move(finding), std::move(cure));
  }

  size_t problems() const;
  void print_text() const;
  void print_json() const;

 private:
  enum class Level { ok, note, problem };

  struct Line {
    Level level;
    std::string topic;
    std::string finding;
    std::string cure;
  };

  void add(Level level, std::string topic, std::string finding, std::string cure) {
    lines_.push_back({level, std::move(topic), std::move(finding), std::move(cure)});
  }
  static const char* name_of(Level level);

  std::vector<Line> lines_;
};

}  // namespace diagnosis
