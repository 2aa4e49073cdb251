// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <cstddef>
#include <cstdint>

namespace forkverbs::protocol {

// The three families of calls: fi_atomic, fi_fetch_atomic and fi_compare_atomic.
enum class AtomicKind : uint8_t { write, fetch, compare };

// Operations and datatypes are plain numbers here, because they come from the wire unchecked.

// 0 for an unknown datatype.
size_t datatype_size(unsigned datatype) noexcept;

bool is_valid_atomic(AtomicKind kind, unsigned op, unsigned datatype) noexcept;

// Applies a valid operation to `count` elements, and stores their former values in `result` unless it is
// null. FI_ATOMIC_READ needs no `operand`, and only the compare family needs `compare`.
//
// No pointer need be aligned. An aligned target element of up to 8 bytes is updated atomically against
// every other thread and process; any other is only as safe as the caller's lock makes it.
void apply_atomic(unsigned op, unsigned datatype, size_t count, std::byte* target, const std::byte* operand,
                  const std::byte* compare, std::byte* result) noexcept;

}  // namespace forkverbs::protocol
