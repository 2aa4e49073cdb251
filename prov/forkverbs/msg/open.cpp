// SPDX-License-Identifier: BSD-2-Clause
#include "msg/open.hpp"

#include "msg/endpoint.hpp"
#include "msg/listener.hpp"

namespace forkverbs::msg {

Result<fid_ep*> open_endpoint(core::Domain& domain, const fi_info& info, void* context) {
  return Endpoint::open(domain, info, context);
}

Result<fid_pep*> open_passive_endpoint(core::Fabric& fabric, const fi_info& info, void* context) {
  return Listener::open(fabric, info, context);
}

Result<fid_ep*> open_shared_receive(core::Domain& domain, const fi_rx_attr& attributes, void* context) {
  return transport::SharedReceive::open(domain, attributes, context);
}

int query_atomic(core::Domain& domain, fi_datatype datatype, fi_op op, fi_atomic_attr& attributes,
                 uint64_t flags) {
  using Form = core::Atomic::Form;
  constexpr uint64_t forms = FI_FETCH_ATOMIC | FI_COMPARE_ATOMIC;
  if ((flags & FI_TAGGED) != 0) return -FI_ENOSYS;
  if (flags == forms || (flags & ~forms) != 0) return -FI_EBADFLAGS;
  const Form form = flags == 0 ? Form::write : flags == FI_FETCH_ATOMIC ? Form::fetch : Form::compare;
  if (domain.device().limits().atomic_cap == IBV_ATOMIC_NONE || !is_native_atomic(form, datatype, op)) {
    return -FI_EOPNOTSUPP;
  }
  attributes = {.count = 1, .size = atomic_size};
  return 0;
}

}  // namespace forkverbs::msg
