// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <stdexcept>
#include <string>

namespace fabtests {

// Everything in this library reports trouble by throwing one of these.
class Failure : public std::runtime_error {
 public:
  explicit Failure(const std::string& what, int code = 0) : std::runtime_error(what), code_(code) {}
  // A positive FI_E* value, or 0.
  int code() const { return code_; }

 private:
  int code_;
};

[[noreturn]] void fail(const std::string& what);
// Throws "what: <the error's text>". Either sign of the code will do.
[[noreturn]] void fail(const std::string& what, long code);

// For libfabric calls, which return a negative code.
inline long check(long result, const char* what) {
  if (result < 0) fail(what, result);
  return result;
}

// For system calls, which set errno.
long check_errno(long result, const char* what);

inline void require(bool condition, const char* what) {
  if (!condition) fail(what);
}

}  // namespace fabtests
