// SPDX-License-Identifier: BSD-2-Clause
#include "core/endpoint.hpp"

#include <rdma/fi_collective.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

namespace forkverbs::core {
namespace {

// libfabric frees these with free().
template <class Attributes>
Status fill_in(Attributes*& attributes, const Attributes* fallback) noexcept {
  if (attributes != nullptr) return {};
  attributes = static_cast<Attributes*>(std::calloc(1, sizeof(Attributes)));
  if (attributes == nullptr) return fail(FI_ENOMEM);
  if (fallback != nullptr) *attributes = *fallback;
  return {};
}

}  // namespace

void refuse_all(fid_ep& endpoint) noexcept {
  endpoint.ops = &unsupported_table<fi_ops_ep>;
  endpoint.cm = &unsupported_table<fi_ops_cm>;
  endpoint.msg = &unsupported_table<fi_ops_msg>;
  endpoint.rma = &unsupported_table<fi_ops_rma>;
  endpoint.tagged = &unsupported_table<fi_ops_tagged>;
  endpoint.atomic = &unsupported_table<fi_ops_atomic>;
  endpoint.collective = &unsupported_table<fi_ops_collective>;
}

Result<Info> Endpoint::complete_info(const Domain& domain, const fi_info& info) noexcept {
  Info copy;
  FV_TRY_ASSIGN(copy, copy_info(info));
  FV_TRY(fill_in(copy->tx_attr, domain.info().tx_attr));
  FV_TRY(fill_in(copy->rx_attr, domain.info().rx_attr));
  if (copy->tx_attr->tclass == FI_TC_UNSPEC) copy->tx_attr->tclass = domain.info().domain_attr->tclass;
  return copy;
}

Endpoint::Endpoint(Domain& domain, Info info, fi_ops& operations, void* context) noexcept
    : Object{operations, context},
      Member{domain, Stage::endpoint},
      info_{std::move(info)},
      tx_{info_->tx_attr->op_flags},
      rx_{info_->rx_attr->op_flags} {
  refuse_all(*this);
}

Status Endpoint::bind_cq(Cq& cq, uint64_t flags) noexcept {
  const bool transmits = (flags & FI_TRANSMIT) != 0;
  const bool receives = (flags & FI_RECV) != 0;
  if ((flags & ~(FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION)) != 0 || !(transmits || receives)) {
    return fail(FI_EBADFLAGS);
  }
  if (&cq.domain() != &domain()) return fail(FI_EDOMAIN);
  if ((transmits && tx_.cq() != nullptr) || (receives && rx_.cq() != nullptr)) {
    FV_WARN(FI_LOG_EP_CTRL, "the endpoint already has a CQ for that direction: bind each once");
    return fail(FI_EINVAL);
  }
  const bool selective = (flags & FI_SELECTIVE_COMPLETION) != 0;
  join(cq);
  if (transmits) tx_.bind(cq, selective);
  if (receives) rx_.bind(cq, selective);
  return {};
}

int Endpoint::control_flags(int command, void* argument) noexcept {
  if (command != FI_GETOPSFLAG && command != FI_SETOPSFLAG) return -FI_ENOSYS;
  if (argument == nullptr) return -FI_EINVAL;
  auto& flags = *static_cast<uint64_t*>(argument);
  const uint64_t which = flags & (FI_TRANSMIT | FI_RECV);
  if (which != FI_TRANSMIT && which != FI_RECV) return -FI_EINVAL;
  Direction& direction = which == FI_TRANSMIT ? tx_ : rx_;
  if (command == FI_GETOPSFLAG) {
    flags = direction.op_flags();
  } else {
    direction.set_op_flags(flags & ~which);
  }
  return 0;
}

}  // namespace forkverbs::core
