// SPDX-License-Identifier: BSD-2-Clause
#pragma once

namespace forkverbs::verbs {

// Asks the kernel whether fork() copies pinned pages for the child. Any failure means no.
bool probe_copy_on_fork() noexcept;

}  // namespace forkverbs::verbs
