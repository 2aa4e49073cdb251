// SPDX-License-Identifier: BSD-2-Clause
#include "provider/transports.hpp"

#include "core/domain.hpp"

namespace forkverbs::provider {
namespace {

Result<fid_ep*> open_endpoint(core::Domain& domain, const fi_info& /*info*/, void* /*context*/) {
  switch (domain.endpoint_type()) {
    default: return fail(FI_ENOSYS);
  }
}

}  // namespace

constinit const core::Transports transports{
    .open_endpoint = open_endpoint,
};

}  // namespace forkverbs::provider
