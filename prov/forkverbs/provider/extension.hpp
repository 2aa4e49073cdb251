// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <rdma/fabric.h>

namespace forkverbs::provider {

// Serves fi_open_ops for rdma/fi_ext_forkverbs.h.
int open_extension(fid* handle, const char* name, uint64_t flags, void** operations, void* context) noexcept;

}  // namespace forkverbs::provider
