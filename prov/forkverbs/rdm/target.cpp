// SPDX-License-Identifier: BSD-2-Clause
#include "rdm/target.hpp"

#include "core/mr.hpp"
#include "rdm/atomic_ops.hpp"
#include "rdm/frame_writer.hpp"

namespace forkverbs::rdm {
namespace {

using wire::Verdict;

// Holds all the memory that serving a request needs, so that serving it cannot fail half-way.
class Service {
 public:
  Service(Engine& engine, Link& link, uint32_t peer_id, size_t reply_length, bool has_cq_data) noexcept
      : engine_{engine}, link_{link}, reply_{engine.operations.make_inbound(link, peer_id)} {
    ready_ = reply_ != nullptr && reply_->payload.allocate(engine.chunks, reply_length) &&
             (!has_cq_data || engine.reporter.accept_remote_data());
    holds_entry_ = ready_ && has_cq_data;
    if (!ready_ && reply_ != nullptr) engine.operations.withdraw(*reply_);
  }

  explicit operator bool() const noexcept { return ready_; }

  void report(uint64_t kind, const wire::Details& details) noexcept {
    engine_.reporter.count_remote_access((kind & FI_REMOTE_WRITE) != 0);
    if (!std::exchange(holds_entry_, false)) return;
    engine_.reporter.tell({.flags = kind | FI_REMOTE_CQ_DATA, .len = details.length, .data = details.data},
                          link_.peer->index);
  }

  Outcome answer(Verdict verdict, wire::Bytes bytes = {}) noexcept {
    if (holds_entry_) engine_.reporter.withdraw_receive();
    reply_->verdict = verdict;
    verdict == Verdict::success ? reply_->payload.write(0, bytes) : reply_->payload.release(engine_.chunks);
    engine_.operations.settle(*reply_);
    return Outcome::handled;
  }

 private:
  Engine& engine_;
  Link& link_;
  Operation* reply_;
  bool ready_;
  bool holds_entry_;
};

// Registering an inherited region again also proves that its memory is still there.
core::Mr* find_region(core::MrTable& regions, uint64_t key) noexcept {
  core::Mr* region = regions.find(key);
  return region != nullptr && region->is_remote() && region->make_current() ? region : nullptr;
}

bool is_valid(const wire::AtomicCode& code, const wire::Body& body) noexcept {
  const auto kind = static_cast<AtomicKind>(code.form);
  if (kind > AtomicKind::compare || !is_valid_atomic(kind, code.op, code.datatype)) return false;
  const size_t operands = (code.op != FI_ATOMIC_READ ? 1 : 0) + (kind == AtomicKind::compare ? 1 : 0);
  return body.payload.size() == operands * body.details.length &&
         std::all_of(body.ranges.begin(), body.ranges.end(), [&](const wire::Range& range) {
           return range.length % datatype_size(code.datatype) == 0;
         });
}

}  // namespace

Outcome hear_atomic(Engine& engine, Link& link, uint8_t flags, const wire::Body& body) noexcept {
  const auto code = wire::AtomicCode::unpack(body.details.subject);
  const size_t length = body.details.length;
  const bool fetches = static_cast<AtomicKind>(code.form) != AtomicKind::write;
  const bool compares = static_cast<AtomicKind>(code.form) == AtomicKind::compare;
  const bool writes = code.op != FI_ATOMIC_READ;
  Service service{engine, link, body.details.id, fetches ? length : 0, (flags & wire::data_flag) != 0};
  if (!service) return Outcome::later;
  if (!is_valid(code, body)) return service.answer(Verdict::invalid);

  core::MrTable& regions = engine.domain.regions();
  const std::lock_guard guard{regions.lock()};
  const uint64_t rights = (fetches ? FI_REMOTE_READ : 0) | (writes ? FI_REMOTE_WRITE : 0);
  for (const wire::Range& range : body.ranges) {
    const core::Mr* region = find_region(regions, range.key);
    if (region == nullptr || !region->allows(rights) || !region->covers(range.address, range.length)) {
      return service.answer(Verdict::denied);
    }
  }

  std::array<std::byte, wire::max_atomic> results;
  size_t offset = 0;
  for (const wire::Range& range : body.ranges) {
    const std::byte* operand = writes ? body.payload.data() + offset : nullptr;
    apply_atomic(code.op, code.datatype, range.length / datatype_size(code.datatype),
                 reinterpret_cast<std::byte*>(uint64_t{range.address}), operand,
                 compares ? operand + length : nullptr, fetches ? results.data() + offset : nullptr);
    offset += range.length;
  }
  service.report(FI_ATOMIC | (fetches ? FI_REMOTE_READ : FI_REMOTE_WRITE), body.details);
  return service.answer(Verdict::success, {results.data(), fetches ? length : 0});
}

Outcome hear_notice(Engine& engine, Link& link, const wire::Header& header, const wire::Body& body) noexcept {
  Service service{engine, link, body.details.id, 0, (header.flags & wire::data_flag) != 0};
  if (!service) return Outcome::later;
  // The key is not checked, since its region may rightly have been closed once the bytes were seen.
  if (!engine.is_rma_target) return service.answer(Verdict::denied);
  const bool wrote = header.type == wire::Type::written;
  service.report(FI_RMA | (wrote ? FI_REMOTE_WRITE : FI_REMOTE_READ), body.details);
  return service.answer(Verdict::success);
}

Outcome hear_key_query(Engine& engine, Link& link, const wire::Body& body) noexcept {
  Service service{engine, link, body.details.id, sizeof(wire::U32), false};
  if (!service) return Outcome::later;
  core::MrTable& regions = engine.domain.regions();
  const std::lock_guard guard{regions.lock()};
  const core::Mr* region = find_region(regions, body.details.subject);
  if (region == nullptr) return service.answer(Verdict::denied);
  return service.answer(Verdict::success, bytes_of(wire::U32{region->rkey()}));
}

}  // namespace forkverbs::rdm
