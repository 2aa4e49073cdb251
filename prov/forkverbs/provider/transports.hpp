// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "core/fabric.hpp"

namespace forkverbs::provider {

// Joins the core to the endpoint types.
extern const core::Transports transports;

}  // namespace forkverbs::provider
