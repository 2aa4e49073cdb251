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
  // When fi_dupinfo runs out of memory, it frees the original's NIC.
  fi_info without_nic = info;
  without_nic.nic = nullptr;
  Info copy{fi_dupinfo(&without_nic)};
  if (!copy) return fail(FI_ENOMEM);
  const int result =
      info.nic != nullptr ? fi_control(&info.nic->fid, FI_DUP, static_cast<void*>(&copy->nic)) : 0;
  if (result != 0 && result != -FI_ENOSYS) return fail(FI_ENOMEM);
  return copy;
}

}  // namespace forkverbs::core
