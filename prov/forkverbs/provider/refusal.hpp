// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <string>
#include <tl/expected.hpp>

namespace forkverbs::provider {

// A value, or the reason why fi_getinfo cannot give it, in words for the log.
template <class T>
using Answer = tl::expected<T, std::string>;

// May throw std::bad_alloc, as most of discovery may.
[[gnu::format(printf, 1, 2)]] std::string formatted(const char* format, ...);

}  // namespace forkverbs::provider

#define FV_REFUSE(...) ::tl::make_unexpected(::forkverbs::provider::formatted(__VA_ARGS__))
