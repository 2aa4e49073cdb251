// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <cstdlib>
#include <cstring>
#include <new>

// libfabric releases what fi_getinfo returns with free(). These throw std::bad_alloc.
namespace forkverbs::provider {

inline void* c_copy(const void* bytes, size_t size) {
  void* copy = std::malloc(size);
  if (copy == nullptr) throw std::bad_alloc{};
  return std::memcpy(copy, bytes, size);
}

template <class T>
T* c_copy(const T& value) {
  return static_cast<T*>(c_copy(&value, sizeof value));
}

// Null stays null.
inline char* c_string(const char* text) {
  return text == nullptr ? nullptr : static_cast<char*>(c_copy(text, std::strlen(text) + 1));
}

}  // namespace forkverbs::provider
