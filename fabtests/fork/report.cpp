// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/fork/report.hpp"

#include <algorithm>

namespace fabtests::fork_suite {
namespace {

const char* label(Status status) {
  switch (status) {
    case Status::passed: return "pass";
    case Status::skipped: return "SKIP";
    default: return "FAIL";
  }
}

std::string escape(const std::string& text) {
  std::string escaped;
  for (const char c : text) {
    switch (c) {
      case '&': escaped += "&amp;"; break;
      case '<': escaped += "&lt;"; break;
      case '>': escaped += "&gt;"; break;
      case '"': escaped += "&quot;"; break;
      default: escaped += c >= ' ' && c <= '~' ? c : '?';
    }
  }
  return escaped;
}

}  // namespace

size_t count(std::span<const Result> results, Status status) {
  return std::ranges::count(results, status, &Result::status);
}

void print_row(FILE* output, const Result& result) {
  std::fprintf(output, "%-28s %s %6.1f s%s%s\n", result.name.c_str(), label(result.status), result.seconds,
               result.note.empty() ? "" : "  ", result.note.c_str());
  std::fflush(output);
}

void print_totals(FILE* output, std::span<const Result> results) {
  std::fprintf(output, "%zu passed, %zu failed, %zu skipped\n", count(results, Status::passed),
               count(results, Status::failed), count(results, Status::skipped));
}

void print_junit(FILE* output, const std::string& title, std::span<const Result> results) {
  std::fprintf(output, "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n");
  std::fprintf(
      output, "<testsuite name=\"%s\" tests=\"%zu\" failures=\"%zu\" errors=\"0\" skipped=\"%zu\">\n",
      escape(title).c_str(), results.size(), count(results, Status::failed), count(results, Status::skipped));
  for (const Result& result : results) {
    std::fprintf(output, "  <testcase classname=\"fork\" name=\"%s\" time=\"%.3f\">",
                 escape(result.name).c_str(), result.seconds);
    if (result.status != Status::passed) {
      std::fprintf(output, "<%s message=\"%s\"/>", result.status == Status::failed ? "failure" : "skipped",
                   escape(result.note).c_str());
    }
    std::fprintf(output, "</testcase>\n");
  }
  std::fprintf(output, "</testsuite>\n");
}

}  // namespace fabtests::fork_suite
