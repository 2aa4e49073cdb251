// SPDX-License-Identifier: BSD-2-Clause
#pragma once

// A sanitizer has its own allocator, which holds freed memory back and makes mappings of its own.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define FABTESTS_SANITIZED 1
#else
#define FABTESTS_SANITIZED 0
#endif
