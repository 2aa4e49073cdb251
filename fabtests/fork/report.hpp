// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <cstdio>
#include <span>
#include <string>

namespace fabtests::fork_suite {

enum class Status { passed, failed, skipped };

struct Result {
  std::string name;
  Status status = Status::failed;
  // Why it failed or was skipped.
  std::string note;
  double seconds = 0;
};

size_t count(std::span<const Result> results, Status status);

void print_row(FILE* output, const Result& result);
void print_totals(FILE* output, std::span<const Result> results);
void print_junit(FILE* output, const std::string& title, std::span<const Result> results);

}  // namespace fabtests::fork_suite
