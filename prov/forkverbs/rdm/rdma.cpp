// SPDX-License-Identifier: BSD-2-Clause
#include "rdm/rdma.hpp"

#include "core/mr.hpp"
#include "rdm/frame_writer.hpp"

namespace forkverbs::rdm {
namespace {

using Step = Operation::Step;
using core::LastingKey;

// Whether the very process that we talk to made the key, so that the NIC's key inside it is good.
bool is_fresh(const Link& link, uint64_t key) noexcept {
  const uint16_t generation = link.peer_hello.key_generation;
  return LastingKey::generation(key) == generation && generation != LastingKey::last_generation;
}

bool owes_notice(const Link& link, uint64_t flags) noexcept {
  return (flags & FI_REMOTE_CQ_DATA) != 0 || (link.peer_hello.flags & wire::wants_rma_notices) != 0;
}

// Swaps each lasting key for the NIC's. False while the peer has to be asked.
bool resolve_keys(Engine& engine, Link& link, Operation& operation) noexcept {
  for (; operation.resolved_ranges < operation.range_count; ++operation.resolved_ranges) {
    wire::Range& range = operation.ranges[operation.resolved_ranges];
    const uint64_t key = range.key;
    if (range.length == 0 || is_fresh(link, key)) {
      range.key = LastingKey::hardware_key(key);
    } else if (const auto known = link.inherited_keys.find(key); known != link.inherited_keys.end()) {
      range.key = known->second;
    } else {
      if (operation.awaits == Operation::Awaits::key || !engine.operations.assign_id(operation, link))
        return false;
      if (FrameWriter frame{engine, link, wire::Type::key_query, sizeof(wire::Details)}) {
        frame.put(bytes_of(wire::Details{.subject = key, .id = operation.id}));
        frame.send();
        operation.awaits = Operation::Awaits::key;
      }
      return false;
    }
  }
  return true;
}

// The next stretch that is contiguous on both sides.
struct Piece {
  size_t part;
  std::byte* local;
  uint64_t remote;
  uint32_t remote_key;
  size_t length;
};

Piece next_piece(const Operation& operation) noexcept {
  size_t part = 0;
  size_t into_part = operation.offset;
  for (; into_part >= operation.parts[part].iov_len; ++part) into_part -= operation.parts[part].iov_len;
  const wire::Range* range = operation.ranges.data();
  size_t into_range = operation.offset;
  for (; into_range >= range->length; ++range) into_range -= range->length;
  return {.part = part,
          .local = static_cast<std::byte*>(operation.parts[part].iov_base) + into_part,
          .remote = range->address + into_range,
          .remote_key = static_cast<uint32_t>(range->key),
          .length = std::min({operation.parts[part].iov_len - into_part, size_t{range->length - into_range},
                              operation.length - operation.offset})};
}

bool post_piece(Engine& engine, Link& link, Operation& operation) noexcept {
  if (!engine.links.make_room(link)) return false;
  const Piece piece = next_piece(operation);
  const bool writes = operation.step == Step::write;
  ibv_sge local{reinterpret_cast<uintptr_t>(piece.local),
                static_cast<uint32_t>(std::min(piece.length, engine.connector.longest_transfer()))};
  ibv_send_wr request{.sg_list = &local,
                      .num_sge = 1,
                      .opcode = writes ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ,
                      .wr = {.rdma = {piece.remote, piece.remote_key}}};
  BouncePool::Buffer* buffer = nullptr;

  if (writes && piece.length <= link.inline_limit) {
    request.send_flags = IBV_SEND_INLINE;
  } else if (operation.has_key(piece.part)) {
    local.lkey = operation.local_keys[piece.part];
  } else {
    buffer = engine.sender.take_buffer(link);
    if (buffer == nullptr) return false;
    local = {reinterpret_cast<uintptr_t>(buffer->data), std::min<uint32_t>(local.length, wire::max_payload),
             buffer->key};
    if (writes) std::memcpy(buffer->data, piece.local, local.length);
    buffer->length = writes ? 0 : local.length;
    buffer->offset = operation.offset;
  }
  OperationPool::begin(operation, link);
  operation.offset += local.length;
  ++operation.posted;
  engine.doorbell.post(link, request, {.operation = &operation, .buffer = buffer},
                       buffer != nullptr || operation.offset == operation.length);
  return true;
}

bool send_notice(Engine& engine, Link& link, Operation& operation) noexcept {
  const bool wrote = (operation.flags & FI_WRITE) != 0;
  const bool wants_reply =
      (operation.flags & FI_DELIVERY_COMPLETE) != 0 && (operation.flags & FI_REMOTE_CQ_DATA) != 0;
  if (wants_reply && !engine.operations.assign_id(operation, link)) return false;
  FrameWriter frame{engine, link, wrote ? wire::Type::written : wire::Type::was_read, sizeof(wire::Details)};
  if (!frame) return false;
  OperationPool::begin(operation, link);
  frame.put(bytes_of(wire::Details{.subject = operation.subject,
                                   .data = operation.data,
                                   .length = operation.length,
                                   .id = wants_reply ? operation.id : wire::no_id}));
  frame.send(wire_flags(operation.flags), wants_reply ? nullptr : &operation);
  operation.awaits = wants_reply ? Operation::Awaits::done : Operation::Awaits::nothing;
  operation.step = wrote ? Step::write : Step::read;
  return true;
}

}  // namespace

Status attach_buffers(Engine& engine, Operation& operation, IovList parts, void* const* descriptors,
                      BufferUse use, size_t worth_registering) noexcept {
  constexpr std::array<int, 3> access_for{0, IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_MW_BIND};
  operation.pins.begin(use, operation.length);
  for (size_t i = 0; i < parts.size(); ++i) {
    core::Mr* region = descriptors != nullptr ? core::Mr::of(descriptors[i]) : nullptr;
    if (region != nullptr) FV_TRY(region->make_current());
    if (parts[i].iov_len == 0) continue;
    const size_t index = operation.part_count++;
    const iovec& part = operation.parts[index] = parts[i];

    // A region's own remote key would let the peer reach all of it, for good.
    if (region != nullptr && use != BufferUse::expose &&
        region->device_allows(access_for[static_cast<size_t>(use)]) &&
        region->covers(reinterpret_cast<uintptr_t>(part.iov_base), part.iov_len)) {
      operation.local_keys[index] = region->lkey();
      operation.keyed_parts |= 1U << index;
      // Binding may have to wait, and a region cannot be deregistered under a window.
      if (use == BufferUse::bind) operation.pins[index] = region->lease().share();
    } else if (part.iov_len >= worth_registering) {
      FV_TRY(operation.pins.want(engine.domain.cache(), index, part));
    }
  }
  if (operation.length >= worth_registering) take_keys(operation);
  return {};
}

void take_keys(Operation& operation) noexcept {
  for (size_t i = 0; i < operation.part_count; ++i) {
    if (!operation.pins[i]) continue;
    operation.local_keys[i] = operation.pins[i].get()->lkey;
    operation.keyed_parts |= 1U << i;
  }
}

bool bind_windows(Engine& engine, Link& link, Operation& operation) noexcept {
  while (operation.bound_windows < operation.range_count) {
    if (!engine.links.make_room(link)) return false;
    const auto window = link.windows.take(engine.domain);
    if (!window) {
      // The receiver asks for copies instead.
      operation.range_count = 0;
      break;
    }
    const size_t part = operation.bound_windows++;
    operation.windows[part] = *window;
    ibv_mw* mw = (*window)->get();
    wire::Range& range = operation.ranges[part];
    const uint32_t key = ibv_inc_rkey(mw->rkey);
    ibv_send_wr request{.opcode = IBV_WR_BIND_MW};
    request.bind_mw = {
        mw, key, {operation.pins[part].get(), range.address, range.length, IBV_ACCESS_REMOTE_READ}};
    engine.doorbell.post(link, request, {}, false);
    // Drivers read the old key as they post, and leave this to us.
    range.key = mw->rkey = key;
  }
  return true;
}

bool post_whole(Engine& engine, Link& link, const core::Message& local, const fi_rma_iov& remote) noexcept {
  const iovec& part = local.iov[0];
  if (part.iov_len == 0 || part.iov_len > engine.connector.longest_transfer() ||
      !is_fresh(link, remote.key) || owes_notice(link, local.flags)) {
    return false;
  }
  const bool writes = (local.flags & FI_WRITE) != 0;
  const bool goes_inline = writes && part.iov_len <= link.inline_limit;
  const auto address = reinterpret_cast<uintptr_t>(part.iov_base);
  const core::Mr* region = core::Mr::of(local.descriptor(0));
  if (region != nullptr && !region->is_current()) return false;
  if (!goes_inline &&
      ((local.flags & FI_INJECT) != 0 || region == nullptr || !region->covers(address, part.iov_len) ||
       !region->device_allows(writes ? 0 : IBV_ACCESS_LOCAL_WRITE))) {
    return false;
  }
  if (!engine.links.make_room(link) || !engine.reporter.accept_transmit(local.flags)) return false;

  ibv_sge buffer{address, static_cast<uint32_t>(part.iov_len), goes_inline ? 0 : region->lkey()};
  ibv_send_wr request{.sg_list = &buffer,
                      .num_sge = 1,
                      .opcode = writes ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ,
                      .send_flags = goes_inline ? unsigned{IBV_SEND_INLINE} : 0U,
                      .wr = {.rdma = {remote.addr, LastingKey::hardware_key(remote.key)}}};
  engine.doorbell.post(link, request, {.context = local.context, .flags = local.flags},
                       !goes_inline || engine.reporter.is_awaited(local.flags));
  return true;
}

bool post_rdma(Engine& engine, Link& link, Operation& operation) noexcept {
  if (!resolve_keys(engine, link, operation)) return false;
  while (operation.offset < operation.length) {
    if (!post_piece(engine, link, operation)) return false;
  }
  if (operation.role != Operation::Role::transmit || !owes_notice(link, operation.flags)) return true;
  operation.step = Step::notice;
  // A send can overtake a read, and the peer may reuse its memory as soon as it has the notice.
  if ((operation.flags & FI_READ) != 0 && operation.posted != 0) return false;
  return send_notice(engine, link, operation);
}

bool hear_key(Engine& engine, Operation& operation, int error, wire::Bytes key) noexcept {
  if (key.size() != (error == 0 ? sizeof(wire::U32) : 0)) return false;
  operation.awaits = Operation::Awaits::nothing;
  if (error != 0) {
    operation.error = error;
    operation.leave_queue();
    engine.operations.settle(operation);
    return true;
  }

  constexpr size_t most_remembered = 4096;
  auto& known = operation.link->inherited_keys;
  wire::Range& range = operation.ranges[operation.resolved_ranges++];
  const uint64_t asked = std::exchange(range.key, uint32_t{wire::load<wire::U32>(key.data())});
  if (known.size() == most_remembered) known.clear();
  // Without memory to remember it, we ask again next time.
  catching([&] { return static_cast<int>(known.emplace(asked, static_cast<uint32_t>(range.key)).second); });
  return true;
}

}  // namespace forkverbs::rdm
