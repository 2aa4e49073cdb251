// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/common/domain.hpp"

#include <rdma/fi_cm.h>

#include <utility>

#include "fabtests/common/failure.hpp"

namespace fabtests {

Address name_of(fid* endpoint) {
  Address address;
  address.size = sizeof address.bytes;
  check(fi_getname(endpoint, address.bytes, &address.size), "fi_getname");
  return address;
}

Fid<fid_fabric> open_fabric(const fi_info& info) {
  fid_fabric* fabric = nullptr;
  check(fi_fabric(info.fabric_attr, &fabric, nullptr), "fi_fabric");
  return Fid<fid_fabric>(fabric);
}

Fid<fid_eq> open_eq(fid_fabric* fabric, fi_wait_obj wait) {
  fi_eq_attr attr{};
  attr.wait_obj = wait;
  fid_eq* eq = nullptr;
  check(fi_eq_open(fabric, &attr, &eq, nullptr), "fi_eq_open");
  return Fid<fid_eq>(eq);
}

Fid<fid_cq> open_cq(fid_domain* domain, fi_cq_format format, fi_wait_obj wait, size_t size) {
  fi_cq_attr attr{};
  attr.format = format;
  attr.wait_obj = wait;
  attr.size = size;
  fid_cq* cq = nullptr;
  check(fi_cq_open(domain, &attr, &cq, nullptr), "fi_cq_open");
  return Fid<fid_cq>(cq);
}

Domain::Domain(Info info, fid_fabric* lent_fabric)
    : info_(std::move(info)),
      own_fabric_(lent_fabric != nullptr ? nullptr : open_fabric(*info_)),
      fabric_(lent_fabric != nullptr ? lent_fabric : own_fabric_.get()) {
  fid_domain* domain = nullptr;
  check(fi_domain(fabric_, info_.get(), &domain, nullptr), "fi_domain");
  domain_.reset(domain);
  if (type() == FI_EP_MSG) return;

  fi_av_attr attr{};
  attr.type = info_->domain_attr->av_type;
  fid_av* av = nullptr;
  check(fi_av_open(domain, &attr, &av, nullptr), "fi_av_open");
  av_.reset(av);
}

fi_addr_t Domain::insert(const Address& address) const {
  fi_addr_t peer = FI_ADDR_NOTAVAIL;
  const long inserted = check(fi_av_insert(av(), address.bytes, 1, &peer, 0, nullptr), "fi_av_insert");
  if (inserted != 1) fail("fi_av_insert", FI_EADDRNOTAVAIL);
  return peer;
}

void Domain::close() {
  check(close_fid(av_), "closing the AV");
  check(close_fid(domain_), "closing the domain");
  check(close_fid(own_fabric_), "closing the fabric");
}

}  // namespace fabtests
