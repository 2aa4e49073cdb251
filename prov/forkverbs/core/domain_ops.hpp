// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <rdma/fi_domain.h>

namespace forkverbs::core {

extern constinit fi_ops domain_fid_operations;
extern constinit fi_ops_domain domain_operations;
extern constinit fi_ops_mr registration_operations;

}  // namespace forkverbs::core
