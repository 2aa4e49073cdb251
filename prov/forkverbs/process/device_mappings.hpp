// SPDX-License-Identifier: BSD-2-Clause
#pragma once

namespace forkverbs::process {

// A driver's mapped queues hold the device file open, and with it all that a dead parent had pinned, so a
// child lets go of them. Verbs do not say what they map, and other libraries map the same file. So we call
// ours whatever appears during one of our calls into rdma-core. Hold the rdma-core lock for these three.

// Before a call that may map something.
void note_foreign_mappings() noexcept;

// After it. `owner` is the object that it made or changed, or null if it failed.
void claim_new_mappings(const void* owner) noexcept;

// After destroying `owner`.
void forget_unmapped(const void* owner) noexcept;

// For the fork handler. Zero pages take the place of our mappings, so that the addresses stay taken and a
// stray access is harmless.
void replace_inherited_mappings() noexcept;

}  // namespace forkverbs::process
