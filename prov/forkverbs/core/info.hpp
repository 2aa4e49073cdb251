// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <rdma/fabric.h>

#include <memory>

#include "base/result.hpp"

namespace forkverbs::core {

struct InfoDeleter {
  void operator()(fi_info* info) const noexcept { fi_freeinfo(info); }
};

// Owns a list of fi_info. They come from libfabric alone, whose structures may be larger than ours.
using Info = std::unique_ptr<fi_info, InfoDeleter>;

// Copies one entry.
inline Result<Info> copy_info(const fi_info& info) noexcept {
  Info copy{fi_dupinfo(&info)};
  if (!copy) return fail(FI_ENOMEM);
  return copy;
}

}  // namespace forkverbs::core
