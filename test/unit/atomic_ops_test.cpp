// SPDX-License-Identifier: BSD-2-Clause
#include "protocol/atomic_arithmetic.hpp"

#include <gtest/gtest.h>
#include <rdma/fi_domain.h>
#include <sys/mman.h>

#include <array>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <thread>

#include "test/unit/atomic_model.hpp"

namespace forkverbs::protocol {
namespace {

using atomic_model::Bytes;

template <class T>
std::byte* bytes_of(T& value) {
  return reinterpret_cast<std::byte*>(&value);
}

// The bytes at an offset from an aligned address, with a fence on either side.
Bytes placed(const Bytes& bytes, size_t offset) {
  Bytes block(offset + bytes.size() + 16, std::byte{0xa5});
  std::memcpy(&block[offset], bytes.data(), bytes.size());
  return block;
}

TEST(AtomicOps, ValidityFollowsTheManual) {
  for (unsigned datatype = 0; datatype < atomic_model::datatype_count; ++datatype) {
    EXPECT_EQ(datatype_size(datatype), atomic_model::size_of(datatype));
    for (unsigned op = 0; op < atomic_model::op_count; ++op) {
      const bool defined = atomic_model::is_defined(op, datatype);
      const bool compares = op >= FI_CSWAP;
      SCOPED_TRACE(testing::Message() << "op " << op << ", datatype " << datatype);
      EXPECT_EQ(is_valid_atomic(AtomicKind::write, op, datatype),
                defined && !compares && op != FI_ATOMIC_READ);
      EXPECT_EQ(is_valid_atomic(AtomicKind::fetch, op, datatype), defined && !compares);
      EXPECT_EQ(is_valid_atomic(AtomicKind::compare, op, datatype), defined && compares);
    }
  }
}

TEST(AtomicOps, UnknownNumbersAreRefused) {
  for (const unsigned beyond : {0U, 1U, 240U, 1U << 31}) {
    EXPECT_EQ(datatype_size(atomic_model::datatype_count + beyond), 0U);
    EXPECT_FALSE(is_valid_atomic(AtomicKind::fetch, FI_SUM, atomic_model::datatype_count + beyond));
    EXPECT_FALSE(is_valid_atomic(AtomicKind::compare, atomic_model::op_count + beyond, FI_INT8));
  }
}

void check_against_model(unsigned op, unsigned datatype, size_t offset, std::mt19937& random) {
  constexpr size_t count = 64;
  SCOPED_TRACE(testing::Message() << "op " << op << ", datatype " << datatype << ", offset " << offset);
  const auto example = atomic_model::make_example(op, datatype, count, random);
  const Bytes operand = placed(example.operand, 1);
  const Bytes compare = placed(example.compare, 3);
  Bytes result = placed(Bytes(example.target.size(), std::byte{0xee}), 5);
  for (std::byte* into : {&result[5], static_cast<std::byte*>(nullptr)}) {
    Bytes target = placed(example.target, offset);
    apply_atomic(op, datatype, count, &target[offset], op == FI_ATOMIC_READ ? nullptr : &operand[1],
                 op >= FI_CSWAP ? &compare[3] : nullptr, into);
    EXPECT_TRUE(target == placed(example.expected, offset));
  }
  EXPECT_TRUE(result == placed(example.target, 5));
}

TEST(AtomicOps, EveryOperationAgreesWithTheModel) {
  std::mt19937 random{1};
  for (unsigned datatype = 0; datatype < atomic_model::datatype_count; ++datatype) {
    for (unsigned op = 0; op < atomic_model::op_count; ++op) {
      if (!atomic_model::is_defined(op, datatype)) continue;
      for (const size_t offset : {16, 17}) check_against_model(op, datatype, offset, random);
    }
  }
}

TEST(AtomicOps, FloatsCompareByValue) {
  const auto after = [](unsigned op, double target, double operand, double compare) {
    apply_atomic(op, FI_DOUBLE, 1, bytes_of(target), bytes_of(operand), bytes_of(compare), nullptr);
    return target;
  };
  EXPECT_EQ(after(FI_CSWAP, -0.0, 7, 0.0), 7);
  EXPECT_TRUE(std::isnan(after(FI_CSWAP, NAN, 7, NAN)));
  EXPECT_EQ(after(FI_CSWAP_NE, NAN, 7, NAN), 7);
  EXPECT_EQ(after(FI_MIN, 3, NAN, 0), 3);
  EXPECT_TRUE(std::isnan(after(FI_SUM, NAN, 1, 0)));
}

TEST(AtomicOps, ResultsCarryNoPadding) {
  if (LDBL_MANT_DIG != 64) GTEST_SKIP() << "long double has no padding on this processor";
  alignas(long double) std::array<std::byte, 2 * sizeof(long double)> target{};
  target.fill(std::byte{0xbf});
  auto result = target;
  apply_atomic(FI_ATOMIC_READ, FI_LONG_DOUBLE_COMPLEX, 1, target.data(), nullptr, nullptr, result.data());
  for (size_t i = 0; i < result.size(); ++i) {
    EXPECT_EQ(static_cast<int>(result[i]), i % sizeof(long double) < 10 ? 0xbf : 0) << "byte " << i;
  }
}

TEST(AtomicOps, ReadingNeedsNoWriteAccess) {
  void* page = mmap(nullptr, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(page, MAP_FAILED);
  for (unsigned datatype = 0; datatype < atomic_model::datatype_count; ++datatype) {
    Bytes result(datatype_size(datatype), std::byte{1});
    apply_atomic(FI_ATOMIC_READ, datatype, 1, static_cast<std::byte*>(page), nullptr, nullptr, result.data());
    EXPECT_TRUE(result == Bytes(result.size()));
  }
  munmap(page, 4096);
}

TEST(AtomicOps, ConcurrentUpdatesLoseNothing) {
  constexpr unsigned rounds = 500'000;
  uint16_t narrow = 0;
  uint64_t wide = 0;
  double real = 0;
  const auto add = [&] {
    uint16_t narrow_one = 1;
    uint64_t wide_one = 1;
    double real_one = 1;
    for (unsigned i = 0; i < rounds; ++i) {
      apply_atomic(FI_SUM, FI_UINT16, 1, bytes_of(narrow), bytes_of(narrow_one), nullptr, nullptr);
      apply_atomic(FI_SUM, FI_UINT64, 1, bytes_of(wide), bytes_of(wide_one), nullptr, nullptr);
      apply_atomic(FI_SUM, FI_DOUBLE, 1, bytes_of(real), bytes_of(real_one), nullptr, nullptr);
    }
  };
  std::thread other{add};
  add();
  other.join();
  EXPECT_EQ(narrow, static_cast<uint16_t>(2 * rounds));
  EXPECT_EQ(wide, 2 * rounds);
  EXPECT_EQ(real, 2 * rounds);
}

}  // namespace
}  // namespace forkverbs::protocol
