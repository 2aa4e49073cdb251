// SPDX-License-Identifier: BSD-2-Clause
#include "memory/protection_domain.hpp"

namespace forkverbs::memory {

Result<std::unique_ptr<ProtectionDomain>> ProtectionDomain::create(verbs::Device& device) noexcept {
  std::unique_ptr<ProtectionDomain> domain{new (std::nothrow) ProtectionDomain};
  if (!domain) return fail(FI_ENOMEM);
  FV_TRY_ASSIGN(domain->pd_, verbs::Pd::make("allocate a protection domain",
                                             [&] { return ibv_alloc_pd(device.context()); }));
  return domain;
}

Result<verbs::Cq> ProtectionDomain::create_cq(int entries, void* context, ibv_comp_channel* channel,
                                              int vector) noexcept {
  return verbs::Cq::make("create a completion queue",
                         [&] { return ibv_create_cq(pd_->context, entries, context, channel, vector); });
}

}  // namespace forkverbs::memory
