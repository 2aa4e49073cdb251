// SPDX-License-Identifier: BSD-2-Clause
#include "test/unit/atomic_model.hpp"

#include <rdma/fi_domain.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <cstdint>
#include <cstring>
#include <functional>

namespace atomic_model {
namespace {

enum Family : uint8_t { signed_integer, unsigned_integer, real, complex };

struct Type {
  Family family;
  size_t size;
};

constexpr std::array<Type, datatype_count> types{{{signed_integer, 1},
                                                  {unsigned_integer, 1},
                                                  {signed_integer, 2},
                                                  {unsigned_integer, 2},
                                                  {signed_integer, 4},
                                                  {unsigned_integer, 4},
                                                  {signed_integer, 8},
                                                  {unsigned_integer, 8},
                                                  {real, sizeof(float)},
                                                  {real, sizeof(double)},
                                                  {complex, 2 * sizeof(float)},
                                                  {complex, 2 * sizeof(double)},
                                                  {real, sizeof(long double)},
                                                  {complex, 2 * sizeof(long double)},
                                                  {signed_integer, 16},
                                                  {unsigned_integer, 16}}};

// An integer is its digits in base 256, lowest first. Any other number is {real part, imaginary part},
// both small enough for every result to be exact in a float.
using Number = std::vector<double>;

bool is_integer(Type type) {
  return type.family < real;
}

Number from_truth(Type type, bool truth) {
  Number number(is_integer(type) ? type.size : 2);
  number[0] = truth ? 1 : 0;
  return number;
}

Number random_number(Type type, std::mt19937& random) {
  Number number = from_truth(type, false);
  if (random() % 5 == 0) return number;
  if (is_integer(type)) {
    constexpr std::array<unsigned, 5> extremes{0, 1, 0x7f, 0x80, 0xff};
    const bool extreme = random() % 2 == 0;
    for (double& digit : number)
      digit = static_cast<double>(extreme ? extremes[random() % 5] : random() % 256);
  } else {
    for (size_t part = 0; part < (type.family == complex ? 2 : 1); ++part) {
      number[part] = static_cast<double>(random() % 17) / 2 - 4;
    }
  }
  return number;
}

template <class T>
void append_as(Bytes& bytes, double value) {
  const auto converted = static_cast<T>(value);
  const size_t start = bytes.size();
  bytes.resize(start + sizeof(T));
  std::memcpy(&bytes[start], &converted, sizeof(T) > 8 && LDBL_MANT_DIG == 64 ? 10 : sizeof(T));
}

void append(Bytes& bytes, Type type, Number number) {
  if (is_integer(type)) {
    if (std::endian::native == std::endian::big) std::reverse(number.begin(), number.end());
    for (const double digit : number) bytes.push_back(static_cast<std::byte>(static_cast<unsigned>(digit)));
    return;
  }
  const size_t parts = type.family == complex ? 2 : 1;
  auto* append_part = append_as<long double>;
  if (type.size / parts == sizeof(float)) append_part = append_as<float>;
  if (type.size / parts == sizeof(double)) append_part = append_as<double>;
  for (size_t part = 0; part < parts; ++part) append_part(bytes, number[part]);
}

bool less(Type type, Number left, Number right) {
  if (!is_integer(type)) return left[0] < right[0];
  for (Number* number : {&left, &right}) {
    if (type.family == signed_integer && number->back() >= 128) number->back() -= 256;
    std::reverse(number->begin(), number->end());
  }
  return left < right;
}

Number carried(Number digits) {
  uint64_t carry = 0;
  for (double& digit : digits) {
    carry += static_cast<uint64_t>(digit);
    digit = static_cast<double>(carry % 256);
    carry /= 256;
  }
  return digits;
}

Number sum(Type type, Number left, const Number& right) {
  for (size_t i = 0; i < left.size(); ++i) left[i] += right[i];
  return is_integer(type) ? carried(left) : left;
}

Number product(Type type, const Number& left, const Number& right) {
  if (type.family == real) return {left[0] * right[0], 0};
  if (type.family == complex) {
    return {left[0] * right[0] - left[1] * right[1], left[0] * right[1] + left[1] * right[0]};
  }
  Number digits(type.size);
  for (size_t i = 0; i < type.size; ++i) {
    for (size_t j = 0; i + j < type.size; ++j) digits[i + j] += left[i] * right[j];
  }
  return carried(digits);
}

Number bitwise(Number left, const Number& right, const std::function<unsigned(unsigned, unsigned)>& how) {
  for (size_t i = 0; i < left.size(); ++i) {
    left[i] = how(static_cast<unsigned>(left[i]), static_cast<unsigned>(right[i]));
  }
  return left;
}

Number outcome(unsigned op, Type type, const Number& target, const Number& operand, const Number& compare) {
  const Number zero = from_truth(type, false);
  const auto swapped_if = [&](bool condition) { return condition ? operand : target; };
  switch (op) {
    case FI_MIN: return swapped_if(less(type, operand, target));
    case FI_MAX: return swapped_if(less(type, target, operand));
    case FI_SUM: return sum(type, target, operand);
    case FI_PROD: return product(type, target, operand);
    case FI_LOR: return from_truth(type, target != zero || operand != zero);
    case FI_LAND: return from_truth(type, target != zero && operand != zero);
    case FI_LXOR: return from_truth(type, (target == zero) != (operand == zero));
    case FI_BOR: return bitwise(target, operand, std::bit_or<>{});
    case FI_BAND: return bitwise(target, operand, std::bit_and<>{});
    case FI_BXOR: return bitwise(target, operand, std::bit_xor<>{});
    case FI_ATOMIC_WRITE: return operand;
    case FI_CSWAP: return swapped_if(compare == target);
    case FI_CSWAP_NE: return swapped_if(compare != target);
    case FI_CSWAP_LE: return swapped_if(!less(type, target, compare));
    case FI_CSWAP_LT: return swapped_if(less(type, compare, target));
    case FI_CSWAP_GE: return swapped_if(!less(type, compare, target));
    case FI_CSWAP_GT: return swapped_if(less(type, target, compare));
    case FI_MSWAP: {
      const Number flips = bitwise(bitwise(target, operand, std::bit_xor<>{}), compare, std::bit_and<>{});
      return bitwise(target, flips, std::bit_xor<>{});
    }
    default: return target;
  }
}

}  // namespace

size_t size_of(unsigned datatype) {
  return types.at(datatype).size;
}

bool is_defined(unsigned op, unsigned datatype) {
  const Type type = types.at(datatype);
  if (op == FI_BOR || op == FI_BAND || op == FI_BXOR || op == FI_MSWAP) return is_integer(type);
  const bool orders = op == FI_MIN || op == FI_MAX || (op >= FI_CSWAP_LE && op <= FI_CSWAP_GT);
  return !orders || type.family != complex;
}

Example make_example(unsigned op, unsigned datatype, size_t count, std::mt19937& random) {
  const Type type = types.at(datatype);
  Example example;
  for (size_t i = 0; i < count; ++i) {
    const Number target = random_number(type, random);
    const Number operand = random_number(type, random);
    const Number compare = random() % 3 == 0 ? target : random_number(type, random);
    append(example.target, type, target);
    append(example.operand, type, operand);
    append(example.compare, type, compare);
    append(example.expected, type, outcome(op, type, target, operand, compare));
  }
  return example;
}

}  // namespace atomic_model
