// SPDX-License-Identifier: BSD-2-Clause
#include "memory/registration.hpp"

namespace forkverbs::memory {

Result<Registration> Registration::create(ProtectionDomain& domain, void* start, size_t length,
                                          int access) noexcept {
  const process::RdmaCoreSection section;
  ibv_mr* mr = ibv_reg_mr(domain.get(), start, length, access);
  if (mr == nullptr) return fail_errno();
  Registration registration;
  registration.mr_ = verbs::Mr{mr};
  return registration;
}

void explain_failure(int error, size_t length) noexcept {
  FV_WARN(FI_LOG_MR, "cannot register %zu bytes: %s; see ulimit -l", length, error_text(error));
}

}  // namespace forkverbs::memory
