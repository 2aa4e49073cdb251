// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <rdma/fi_errno.h>

#include <cerrno>
#include <cstdlib>
#include <tl/expected.hpp>

namespace forkverbs {

// A value, or a negative libfabric error code.
template <class T>
using Result = tl::expected<T, int>;
using Status = Result<void>;

// Takes a code of either sign, since rdma-core and libfabric disagree on it.
inline tl::unexpected<int> fail(int code) noexcept {
  return tl::unexpected<int>{code == 0 ? -FI_EOTHER : -std::abs(code)};
}

// For a call that reports through errno.
inline tl::unexpected<int> fail_errno() noexcept {
  return fail(errno);
}

inline int to_code(const Status& status) noexcept {
  return status ? 0 : status.error();
}

}  // namespace forkverbs

// Returns the error of a failed Result from the enclosing function.
#define FV_TRY(expression)                                                                 \
  do {                                                                                     \
    if (const auto& tried = (expression); !tried) return ::forkverbs::fail(tried.error()); \
  } while (false)

// As FV_TRY, and moves the value into `target` on success.
#define FV_TRY_ASSIGN(target, expression)                \
  do {                                                   \
    auto tried = (expression);                           \
    if (!tried) return ::forkverbs::fail(tried.error()); \
    (target) = std::move(*tried);                        \
  } while (false)
