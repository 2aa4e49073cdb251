// SPDX-License-Identifier: BSD-2-Clause
#include "provider/transports.hpp"

#include "core/domain.hpp"
#include "msg/open.hpp"

namespace forkverbs::provider {
namespace {

Result<fid_ep*> open_endpoint(core::Domain& domain, const fi_info& info, void* context) {
  switch (domain.endpoint_type()) {
    case FI_EP_MSG: return msg::open_endpoint(domain, info, context);
    default: return fail(FI_ENOSYS);
  }
}

}  // namespace

constinit const core::Transports transports{
    .open_endpoint = open_endpoint,
    .open_passive_endpoint = msg::open_passive_endpoint,
    .open_shared_receive = msg::open_shared_receive,
    .query_atomic = msg::query_atomic,
};

}  // namespace forkverbs::provider
