// SPDX-License-Identifier: BSD-2-Clause
#include "memory/pinned_block.hpp"

namespace forkverbs::memory {

Result<PinnedBlock> PinnedBlock::create(ProtectionDomain& domain, size_t bytes, int access) noexcept {
  PinnedBlock block;
  FV_TRY_ASSIGN(block.pages_, OwnPages::map(bytes));
  FV_TRY_ASSIGN(block.registration_, Registration::create(domain, block.pages_, access));
  return block;
}

PinnedBlock& PinnedBlock::operator=(PinnedBlock&& other) noexcept {
  // The registration must go before its pages.
  registration_ = std::move(other.registration_);
  pages_ = std::move(other.pages_);
  return *this;
}

}  // namespace forkverbs::memory
