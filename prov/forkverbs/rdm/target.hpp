// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "rdm/receiver.hpp"

// What peers ask of this endpoint's registered memory, beyond what the NIC serves alone.
namespace forkverbs::rdm {

Outcome hear_atomic(Engine& engine, Link& link, uint8_t flags, const wire::Body& body) noexcept;
Outcome hear_notice(Engine& engine, Link& link, const wire::Header& header, const wire::Body& body) noexcept;
Outcome hear_key_query(Engine& engine, Link& link, const wire::Body& body) noexcept;

}  // namespace forkverbs::rdm
