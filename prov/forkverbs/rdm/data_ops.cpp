// SPDX-License-Identifier: BSD-2-Clause
#include "core/atomic_ops.hpp"
#include "core/message_ops.hpp"
#include "core/rma_ops.hpp"
#include "rdm/endpoint.hpp"

namespace forkverbs::rdm {

void Endpoint::install_data_operations() noexcept {
  using namespace core;
  msg = table_for(domain(), message_operations<Endpoint, Locked>, message_operations<Endpoint, Unlocked>);
  tagged = table_for(domain(), tagged_operations<Endpoint, Locked>, tagged_operations<Endpoint, Unlocked>);
  rma = table_for(domain(), rma_operations<Endpoint, Locked>, rma_operations<Endpoint, Unlocked>);
  atomic = table_for(domain(), atomic_operations<Endpoint, Locked>, atomic_operations<Endpoint, Unlocked>);
}

}  // namespace forkverbs::rdm
