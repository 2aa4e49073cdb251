// SPDX-License-Identifier: BSD-2-Clause
#include "rdm/inbox.hpp"

#include "core/mr.hpp"
#include "memory/address_space.hpp"
#include "rdm/operation.hpp"

namespace forkverbs::rdm {

Receive* Inbox::take_piece(Receive& buffer, size_t length) noexcept {
  Receive* piece = create(buffer.context, buffer.flags & ~FI_MULTI_RECV);
  if (piece == nullptr) return nullptr;
  iovec& rest = buffer.parts[0];
  piece->capacity = std::min(length, rest.iov_len);
  piece->part_count = 1;
  piece->parts[0] = {rest.iov_base, piece->capacity};
  piece->descriptors[0] = buffer.descriptors[0];
  piece->buffer_of_piece = &buffer;

  rest = {static_cast<std::byte*>(rest.iov_base) + piece->capacity, rest.iov_len - piece->capacity};
  ++buffer.open_pieces;
  if (rest.iov_len < std::max<size_t>(min_multi_receive_, 1)) {
    queue(buffer.flags).remove(buffer);
    buffer.is_spent = true;
  }
  return piece;
}

void Inbox::end(Receive& receive, fi_cq_tagged_entry entry, const Peer* sender, int error) noexcept {
  Receive* buffer = receive.buffer_of_piece;
  const bool releases_buffer = buffer != nullptr && --buffer->open_pieces == 0 && buffer->is_spent;
  if ((receive.flags & FI_MULTI_RECV) != 0 || (releases_buffer && buffer->withdrawn_for == 0)) {
    entry.flags |= FI_MULTI_RECV;
  }

  if (error != 0) {
    reporter_.receive_failed(entry, error);
  } else if (entry.len > receive.capacity) {
    const size_t overflow = std::exchange(entry.len, receive.capacity) - receive.capacity;
    reporter_.receive_failed(entry, FI_ETRUNC, overflow);
  } else if (reports_strangers_ && sender->index == FI_ADDR_NOTAVAIL) {
    reporter_.received_from_stranger(entry, sender->address);
  } else {
    const bool wants_entry = (receive.flags & FI_COMPLETION) != 0 || (entry.flags & FI_MULTI_RECV) != 0;
    reporter_.receive_succeeded(entry, sender->index, wants_entry);
  }
  receives_.destroy(&receive);

  if (!releases_buffer) return;
  buffer->withdrawn_for != 0 ? fail(*buffer, buffer->withdrawn_for) : withdraw(*buffer);
}

void Inbox::fail(Receive& receive, int error) noexcept {
  const uint64_t tag = receive.buffer_of_piece == nullptr ? receive.pattern.label.tag : 0;
  end(receive, entry_for(receive, {.tag = tag}), nullptr, error);
}

void Inbox::withdraw(Receive& receive) noexcept {
  reporter_.withdraw_receive();
  receives_.destroy(&receive);
}

void Inbox::fail_posted(Receive& posted, int error) noexcept {
  queue(posted.flags).remove(posted);
  if (posted.open_pieces == 0) return fail(posted, error);
  posted.is_spent = true;
  posted.withdrawn_for = error;
}

bool Inbox::cancel(void* context) noexcept {
  Receive* found = nullptr;
  for (PostedQueue* posted : {&tagged_, &untagged_}) {
    posted->for_each([&](PostedQueue::Entry& entry) {
      auto& receive = static_cast<Receive&>(entry);
      if (receive.context == context && (found == nullptr || receive.sequence < found->sequence))
        found = &receive;
    });
  }
  if (found != nullptr) fail_posted(*found, FI_ECANCELED);
  return found != nullptr;
}

void Inbox::let_go_of_regions(core::MrTable& regions) noexcept {
  const auto is_usable = [&](void* descriptor, const iovec& part) {
    if (descriptor == nullptr || part.iov_len == 0) return true;
    const auto bytes = memory::Range::of(part.iov_base, part.iov_len);
    return regions.contains(core::Mr::of(descriptor)) && bytes &&
           memory::is_fully_mapped(bytes->rounded_out(memory::base_page_size()));
  };
  for (PostedQueue* posted : {&tagged_, &untagged_}) {
    posted->for_each([&](PostedQueue::Entry& entry) {
      auto& receive = static_cast<Receive&>(entry);
      for (size_t i = 0; i < receive.part_count; ++i) {
        if (!is_usable(std::exchange(receive.descriptors[i], nullptr), receive.parts[i])) {
          return fail_posted(receive, FI_ECANCELED);
        }
      }
    });
  }
}

void Inbox::fail_all(int error) noexcept {
  for (PostedQueue* posted : {&tagged_, &untagged_}) {
    posted->for_each([&](PostedQueue::Entry& entry) { fail_posted(static_cast<Receive&>(entry), error); });
  }
}

}  // namespace forkverbs::rdm
