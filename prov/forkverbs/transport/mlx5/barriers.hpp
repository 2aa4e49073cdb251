// SPDX-License-Identifier: BSD-2-Clause
#pragma once

// The orderings that a device needs, which C++ fences do not promise. They are as strong as libmlx5's.
namespace forkverbs::transport::mlx5 {

#if defined(__x86_64__)
inline constexpr bool has_barriers = true;
#define FORKVERBS_TO_DEVICE ""
#define FORKVERBS_FROM_DEVICE "lfence"
#define FORKVERBS_FLUSH "sfence"
#elif defined(__aarch64__)
inline constexpr bool has_barriers = true;
#define FORKVERBS_TO_DEVICE "dsb st"
#define FORKVERBS_FROM_DEVICE "dsb ld"
#define FORKVERBS_FLUSH "dsb st"
#elif defined(__powerpc64__)
inline constexpr bool has_barriers = true;
#define FORKVERBS_TO_DEVICE "sync"
#define FORKVERBS_FROM_DEVICE "lwsync"
#define FORKVERBS_FLUSH "sync"
#else
inline constexpr bool has_barriers = false;
#define FORKVERBS_TO_DEVICE ""
#define FORKVERBS_FROM_DEVICE ""
#define FORKVERBS_FLUSH ""
#endif

// The device sees earlier stores to memory before later ones.
inline void order_stores() noexcept {
  asm volatile(FORKVERBS_TO_DEVICE ::: "memory");
}

// Later loads see all that the device wrote before what has just been read.
inline void order_loads() noexcept {
  asm volatile(FORKVERBS_FROM_DEVICE ::: "memory");
}

// Goes on both sides of a write to the device's registers, which are mapped for write combining.
inline void flush_writes() noexcept {
  asm volatile(FORKVERBS_FLUSH ::: "memory");
}

}  // namespace forkverbs::transport::mlx5
