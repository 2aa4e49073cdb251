// SPDX-License-Identifier: BSD-2-Clause
#include "rdm/receive.hpp"

namespace forkverbs::rdm {
namespace {

// Reports a message without receiving it, or that there is none.
void describe(Engine& engine, const core::Message& request, const Arrival* arrival) noexcept {
  fi_cq_tagged_entry entry{.op_context = request.context, .flags = FI_TAGGED | FI_RECV, .tag = request.tag};
  if (arrival == nullptr) return engine.reporter.tell(entry, FI_ADDR_NOTAVAIL, FI_ENOMSG);
  entry.flags |= arrival->envelope.flags;
  entry.len = arrival->envelope.length;
  entry.data = arrival->envelope.data;
  entry.tag = arrival->envelope.tag;
  engine.reporter.tell(entry, arrival->sender->index);
}

ssize_t peek(Engine& engine, const core::Message& request, const Pattern& pattern) noexcept {
  // A caller that peeks in a loop always has an answer in its CQ, so reading that makes no progress.
  engine.progress();
  if (!engine.reporter.accept_receive()) return -FI_ENOMEM;
  Arrival* arrival = engine.receiver.find(request.flags, pattern);
  describe(engine, request, arrival);
  if (arrival == nullptr) return 0;
  if ((request.flags & FI_DISCARD) != 0) {
    engine.receiver.deliver(*arrival, nullptr);
  } else if ((request.flags & FI_CLAIM) != 0) {
    engine.receiver.claim(*arrival, request.context);
  }
  return 0;
}

// A claimed message is gone if its link failed before its data came, or if it is the parent's.
ssize_t take_claimed(Engine& engine, const core::Message& request, const Pattern& pattern) noexcept {
  Arrival* arrival = engine.receiver.claimed_by(request.context);
  Receive* receive = nullptr;
  if (arrival == nullptr || (request.flags & FI_DISCARD) != 0) {
    if (!engine.reporter.accept_receive()) return -FI_ENOMEM;
    describe(engine, request, arrival);
  } else if (receive = engine.inbox.accept(request, pattern); receive == nullptr) {
    return -FI_ENOMEM;
  }
  if (arrival != nullptr) engine.receiver.deliver(*arrival, receive);
  return 0;
}

ssize_t post_buffer(Engine& engine, const core::Message& request, const Pattern& pattern) noexcept {
  if (request.iov.size() != 1) return -FI_EINVAL;
  Receive* buffer = engine.inbox.accept(request, pattern);
  if (buffer == nullptr) return -FI_ENOMEM;
  if (!engine.inbox.post(*buffer)) return -FI_EAGAIN;

  for (bool is_spent = false; !is_spent;) {
    Arrival* arrival = engine.receiver.find(request.flags, pattern);
    if (arrival == nullptr) break;
    Receive* piece = engine.inbox.take(*buffer, arrival->envelope.length);
    if (piece == nullptr) {
      // Left posted, it would take later messages ahead of this one.
      engine.inbox.fail_posted(*buffer, FI_ENOMEM);
      break;
    }
    is_spent = buffer->is_spent;
    engine.receiver.deliver(*arrival, piece);
  }
  return 0;
}

ssize_t post_special_receive(Engine& engine, const core::Message& request, const Pattern& pattern) noexcept {
  if ((request.flags & FI_TAGGED) == 0) {
    return (request.flags & (FI_PEEK | FI_CLAIM | FI_DISCARD)) == 0 ? post_buffer(engine, request, pattern)
                                                                    : -FI_EBADFLAGS;
  }
  // An endpoint's default flags may hold FI_MULTI_RECV, which is for its untagged receives.
  core::Message tagged = request;
  tagged.flags &= ~FI_MULTI_RECV;
  if ((tagged.flags & FI_PEEK) != 0) return peek(engine, tagged, pattern);
  if ((tagged.flags & FI_CLAIM) != 0) return take_claimed(engine, tagged, pattern);
  return (tagged.flags & FI_DISCARD) == 0 ? post_receive(engine, tagged, pattern.label.source)
                                          : -FI_EBADFLAGS;
}

}  // namespace

ssize_t post_receive(Engine& engine, const core::Message& request, fi_addr_t source) noexcept {
  if (request.iov.size() > max_parts || has_null_part(request.iov)) [[unlikely]]
    return -FI_EINVAL;
  for (size_t i = 0; i < request.iov.size(); ++i) {
    if (!is_usable(request.descriptor(i))) [[unlikely]]
      return -FI_EFAULT;
  }
  const Pattern pattern = Pattern::of(source, request.tag, request.ignore);
  if ((request.flags & special_receive_flags) != 0) [[unlikely]]
    return post_special_receive(engine, request, pattern);

  Receive* receive = engine.inbox.accept(request, pattern);
  if (receive == nullptr) [[unlikely]]
    return -FI_ENOMEM;
  if (Arrival* arrival = engine.receiver.find(request.flags, pattern)) {
    engine.receiver.deliver(*arrival, receive);
    return 0;
  }
  return engine.inbox.post(*receive) ? 0 : -FI_EAGAIN;
}

}  // namespace forkverbs::rdm
