// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "fabtests/common/process.hpp"
#include "fabtests/soak/ledger.hpp"

namespace fabtests::soak {

Domain open_domain(Options options, fi_ep_type type);

// Checks and echoes every message, until it is killed. It notifies once its addresses are in the ledger,
// and answers each notification with its Footprint.
[[noreturn]] void serve(const Options& options, Ledger& ledger, const Channel& channel);

}  // namespace fabtests::soak
