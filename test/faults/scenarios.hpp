// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "test/faults/runner.hpp"

namespace faults {

// killed/*, cut/* and removed/*: a peer is lost in each phase of a conversation.
void add_lost_peers(Scenarios& scenarios);
// slow/*, lossy/*, restarts/* and all-to-all: what must not end in an error.
void add_live_peers(Scenarios& scenarios);
// bad/*: a peer that breaks the protocol.
void add_bad_peers(Scenarios& scenarios);
// bad/rxm/*: the same in ofi_rxm's protocol.
void add_bad_rxm_peers(Scenarios& scenarios);

// The scenario's own peer on the other host.
Address remote_peer();
// FI_FORKVERBS_PEER_TIMEOUT, or its default.
double peer_timeout();

}  // namespace faults
