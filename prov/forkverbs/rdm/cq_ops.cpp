// SPDX-License-Identifier: BSD-2-Clause
#include "core/direct_read.hpp"
#include "protocol/native/progress.hpp"
#include "rdm/endpoint.hpp"

namespace forkverbs::rdm {
namespace {

// Writes completions straight into the buffer of fi_cq_read, for as long as none is queued ahead of them.
template <class Format>
class ReaderSink {
 public:
  ReaderSink(core::Cq& cq, void* buffer, size_t count) noexcept
      : cq_{cq}, next_{static_cast<Format*>(buffer)}, room_{count} {}

  size_t taken() const noexcept { return taken_; }
  bool has_room() const noexcept { return taken_ < room_; }
  void keep_order() noexcept {
    if (!cq_.is_empty()) room_ = 0;
  }

  void transmitted(void* context, uint64_t flags) noexcept {
    put({.op_context = context, .flags = flags & core::kind_flags});
  }
  // Only this thread sees the entry, so it can go first, and need not be kept across the copy.
  [[gnu::always_inline]] void received(const fi_cq_tagged_entry& entry, fi_addr_t /*source*/,
                                       const std::byte* payload) noexcept {
    put(entry);
    copy_short(entry.buf, payload, entry.len);
  }

 private:
  [[gnu::always_inline]] void put(const fi_cq_tagged_entry& entry) noexcept {
    Format& out = *next_++;
    ++taken_;
    out.op_context = entry.op_context;
    if constexpr (requires { out.len; }) {
      out.flags = entry.flags;
      out.len = entry.len;
    }
    if constexpr (requires { out.data; }) {
      out.buf = entry.buf;
      out.data = entry.data;
    }
    if constexpr (requires { out.tag; }) out.tag = entry.tag;
  }

  core::Cq& cq_;
  Format* next_;
  size_t room_;
  size_t taken_ = 0;
};

[[gnu::noinline]] ssize_t read_in_general(core::Cq& cq, void* buffer, size_t count) noexcept {
  return cq.read<Endpoint>(buffer, count);
}

}  // namespace

template <class Format>
inline ssize_t Endpoint::read(core::Cq& cq, void* buffer, size_t count) noexcept {
  // Another source would have taken this entry point away, but ours may have closed.
  if (!cq.is_empty() || cq.sources().empty() || buffer == nullptr) [[unlikely]]
    return read_in_general(cq, buffer, count);
  ReaderSink<Format> sink{cq, buffer, count};
  static_cast<Endpoint&>(*cq.sources().front()).worker_->progress(sink);
  if (sink.taken() == 0) return cq.read_queued<Format>(buffer, count);
  cq.unreserve(sink.taken());
  return static_cast<ssize_t>(sink.taken());
}

void Endpoint::attach_to(core::Cq& cq) {
  cq.attach_as(*this);
  if (cq.sources().size() == 1 && reporter_.reports_only_to(cq)) core::read_directly_from<Endpoint>(cq);
}

}  // namespace forkverbs::rdm
