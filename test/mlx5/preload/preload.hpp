// SPDX-License-Identifier: BSD-2-Clause
// The library that puts a program on the model. It only passes calls on: the work is done in another
// process, and posting and polling never come here.
#pragma once

#include <dlfcn.h>

#include <cstdint>

#include "test/mlx5/protocol.hpp"

// The definition of a function that this library's definition hides.
#define NEXT(name)                                                                            \
  ([] {                                                                                       \
    static decltype(&::name) found = nullptr;                                                 \
    if (found == nullptr) found = reinterpret_cast<decltype(found)>(dlsym(RTLD_NEXT, #name)); \
    return found;                                                                             \
  }())

namespace connectx {

const char* model_folder();

// These return a descriptor, or -1 with errno set.
int open_registers();
int connect_to_model(const char* socket_name, int flags);

// Runs one ioctl or write on a device file. Returns zero or an error number.
int call_model(int fd, const void* data, size_t size);

}  // namespace connectx
