// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "core/request.hpp"
#include "rdm/link.hpp"

// The NIC's own reads and writes, for RMA and for fetching announced messages.
namespace forkverbs::rdm {

class Engine;

using BufferUse = memory::TransferPins::Use;

// Gives an operation its buffers, and keys for those that the NIC can use: from their descriptors, or from
// the cache if they are at least `worth_registering` long. If any pins are then missing, make them and call
// take_keys(). A part that gets no key is copied. It fails only for memory that is not there.
Status attach_buffers(Engine& engine, Operation& operation, IovList parts, void* const* descriptors,
                      BufferUse use, size_t worth_registering) noexcept;
void take_keys(Operation& operation) noexcept;

// A step of the Sender: lets the peer read an announced message. False if it must wait.
bool bind_windows(Engine& engine, Link& link, Operation& operation) noexcept;

// A step of the Sender: posts the operation's reads or writes, and then any notice that the peer is owed.
bool post_rdma(Engine& engine, Link& link, Operation& operation) noexcept;

// The answer to a key query. False if it is malformed.
bool hear_key(Engine& engine, Operation& operation, int error, wire::Bytes key) noexcept;

// The short way for RMA from one buffer to one range: a single work request, with no operation. False,
// with nothing changed, if it needs more.
bool post_whole(Engine& engine, Link& link, const core::Message& local, const fi_rma_iov& remote) noexcept;

}  // namespace forkverbs::rdm
