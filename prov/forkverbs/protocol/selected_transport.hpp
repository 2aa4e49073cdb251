// SPDX-License-Identifier: BSD-2-Clause
#pragma once

// The one place that names the transport. The simulation compiles the protocols with a header of its own.
#ifndef FORKVERBS_TRANSPORT
#include "transport/hybrid/hybrid_transport.hpp"
#define FORKVERBS_TRANSPORT transport::HybridTransport
#endif

namespace forkverbs::protocol {

using Transport = FORKVERBS_TRANSPORT;
static_assert(transport::IsTransport<Transport>);
using Channel = Transport::Channel;
using Buffers = Transport::Buffers;
using Memory = Transport::Memory;

}  // namespace forkverbs::protocol
