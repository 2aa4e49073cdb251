// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <cstddef>
#include <random>
#include <vector>

// What fi_atomic(3) says, worked out byte by byte and with none of the provider's code.
namespace atomic_model {

using Bytes = std::vector<std::byte>;

inline constexpr unsigned op_count = 19;
inline constexpr unsigned datatype_count = 16;

size_t size_of(unsigned datatype);
bool is_defined(unsigned op, unsigned datatype);

// Random inputs, rich in extremes and ties, and the target as the operation must leave it.
struct Example {
  Bytes target;
  Bytes operand;
  Bytes compare;
  Bytes expected;
};
Example make_example(unsigned op, unsigned datatype, size_t count, std::mt19937& random);

}  // namespace atomic_model
