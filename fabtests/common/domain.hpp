// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>

#include <cstddef>
#include <memory>

#include "fabtests/common/options.hpp"

namespace fabtests {

struct FidCloser {
  template <class T>
  void operator()(T* object) const {
    fi_close(&object->fid);
  }
};
template <class T>
using Fid = std::unique_ptr<T, FidCloser>;

// Closes now, and returns what fi_close did. A fid that refuses stays owned.
template <class T>
int close_fid(Fid<T>& owner) {
  const int result = owner ? fi_close(&owner->fid) : 0;
  if (result != -FI_EBUSY) static_cast<void>(owner.release());
  return result;
}

// What fi_getname gave. Plain bytes, so that it can travel in a message or over a Channel.
struct Address {
  size_t size = 0;
  unsigned char bytes[120] = {};

  bool operator==(const Address&) const = default;
};
Address name_of(fid* endpoint);

Fid<fid_fabric> open_fabric(const fi_info& info);
Fid<fid_eq> open_eq(fid_fabric* fabric, fi_wait_obj wait = FI_WAIT_UNSPEC);
// A size of 0 is the provider's default.
Fid<fid_cq> open_cq(fid_domain* domain, fi_cq_format format, fi_wait_obj wait = FI_WAIT_NONE,
                    size_t size = 0);

// A fabric, a domain and, for connectionless endpoints, the AV that they share.
class Domain {
 public:
  explicit Domain(const Options& options) : Domain(get_info(options)) {}
  // Opens a fabric of its own, unless it is lent one.
  explicit Domain(Info info, fid_fabric* lent_fabric = nullptr);

  fi_info& info() const { return *info_; }
  fid_fabric* fabric() const { return fabric_; }
  fid_domain* get() const { return domain_.get(); }
  fid_av* av() const { return av_.get(); }

  fi_ep_type type() const { return info_->ep_attr->type; }
  bool has_mr_mode(int bit) const { return (info_->domain_attr->mr_mode & bit) != 0; }
  // Bytes that lead every receive buffer, or every send buffer, and belong to the provider (FI_MSG_PREFIX).
  size_t prefix() const { return prefix_under(info_->rx_attr->mode); }
  size_t send_prefix() const { return prefix_under(info_->tx_attr->mode); }

  fi_addr_t insert(const Address& address) const;
  // As the destructor, but throws if a close fails.
  void close();

 private:
  size_t prefix_under(uint64_t mode) const {
    return (mode & FI_MSG_PREFIX) != 0 ? info_->ep_attr->msg_prefix_size : 0;
  }

  Info info_;
  Fid<fid_fabric> own_fabric_;
  fid_fabric* fabric_;
  Fid<fid_domain> domain_;
  Fid<fid_av> av_;
};

}  // namespace fabtests
