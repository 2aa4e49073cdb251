// SPDX-License-Identifier: BSD-2-Clause
// Completion queues and shared receive queues.
#include <rdma/ib_user_verbs.h>

#include <cstring>

#include "test/mlx5/nic/objects.hpp"

namespace connectx {
namespace {

// The words of a CQ's doorbell record.
constexpr size_t consumer_word = 0;
constexpr size_t arming_word = 1;
constexpr uint32_t index_mask = 0xffffff;
constexpr uint32_t solicited_only = 1U << 24;

// A driver's first arming writes zero to a word that already holds zero, and its write to the UAR can be
// overwritten before the model sees it. So the model marks the word, which no driver reads.
constexpr uint32_t never_armed = ~0U;

}  // namespace

CompletionQueue::CompletionQueue(Context& context, uint64_t user_handle, Ring ring, DoorbellRecord record,
                                 std::shared_ptr<EventFile> channel, bool ignores_overrun)
    : EventSource(context, user_handle),
      ring_(std::move(ring)),
      record_(std::move(record)),
      channel_(std::move(channel)),
      ignores_overrun_(ignores_overrun) {
  record_.overwrite(arming_word, never_armed);
  context_.cqs.insert(this);
}

CompletionQueue::~CompletionQueue() {
  context_.cqs.erase(this);
}

uint32_t CompletionQueue::entries_since(uint32_t index) const {
  return (produced_ - index) & index_mask;
}

bool CompletionQueue::has_room() {
  if (ignores_overrun_ || entries_since(record_.word(consumer_word)) < ring_.entries) return true;
  record_.fetch();
  return entries_since(record_.word(consumer_word)) < ring_.entries;
}

void CompletionQueue::push(mlx5_cqe64 entry, uint8_t opcode, bool is_solicited, ConstBytes scattered) {
  if (has_overrun_) return;
  if (!has_room()) {
    has_overrun_ = true;
    return raise(IBV_EVENT_CQ_ERR);
  }
  const uint64_t start = uint64_t{produced_ % ring_.entries + 1} * ring_.entry_size - sizeof entry;
  entry.op_own = static_cast<uint8_t>(opcode << 4 | ((produced_ & ring_.entries) != 0 ? 1 : 0));
  if (scattered.size() > sizeof entry / 2) {
    ring_.pages->write(start - sizeof entry, scattered);
    entry.op_own |= MLX5_INLINE_SCATTER_64;
  } else if (!scattered.empty()) {
    std::ranges::copy(scattered, bytes_of(entry).begin());
    entry.op_own |= MLX5_INLINE_SCATTER_32;
  }
  // The last byte hands the entry to the driver.
  ring_.pages->write(start, bytes_of(entry).first(sizeof entry - 1));
  ring_.pages->write(start + sizeof entry - 1, bytes_of(entry.op_own));
  ++produced_;
  if (is_solicited || opcode == MLX5_CQE_REQ_ERR || opcode == MLX5_CQE_RESP_ERR) solicited_ = produced_;
  notify_if_armed();
}

// A request carries the count of events that the driver has read, so one event answers all that have the same
// count. It also carries the consumer's index, and is answered at once if there are entries beyond that.
void CompletionQueue::notify_if_armed() {
  const uint32_t request = record_.word(arming_word);
  const uint32_t sequence = request >> 28;
  if (!channel_ || request == never_armed || sequence == answered_sequence_) return;
  const uint32_t unread = entries_since(request);
  if (unread == 0) return;
  if ((request & solicited_only) != 0 && (!solicited_ || entries_since(*solicited_) >= unread)) return;
  answered_sequence_ = sequence;
  ++notifications_;
  channel_->push(const_bytes_of(ib_uverbs_comp_event_desc{user_handle_}));
}

void CompletionQueue::note_activity(uint64_t bit) {
  record_.fetch();
  const uint32_t consumer = record_.word(consumer_word);
  if (std::exchange(noted_consumer_, consumer) != consumer) activity.read_cqs |= bit;
  if (entries_since(consumer) != 0) activity.waiting_cqs |= bit;
}

// The driver copies the unread entries to the new ring, up to a mark in the old one.
void CompletionQueue::resize(Ring ring) {
  record_.fetch();
  require(!has_overrun_ && entries_since(record_.word(consumer_word)) < std::min(ring.entries, ring_.entries),
          EINVAL);
  push({}, MLX5_CQE_RESIZE_CQ);
  ring_ = std::move(ring);
}

uint32_t CompletionQueue::settle_notifications() {
  return notifications_ == 0 ? 0 : notifications_ - channel_->withdraw(user_handle_, sizeof user_handle_);
}

std::vector<Segment> parse_segments(ConstBytes segments) {
  std::vector<Segment> parsed;
  for (mlx5_wqe_data_seg segment; segments.size() >= sizeof segment;
       segments = segments.subspan(sizeof segment)) {
    std::memcpy(&segment, segments.data(), sizeof segment);
    if (be32toh(segment.lkey) == MLX5_INVALID_LKEY) break;
    // To the hardware, a count of zero means 2 GiB.
    const uint32_t count = be32toh(segment.byte_count);
    parsed.push_back({be32toh(segment.lkey), be64toh(segment.addr), count != 0 ? count : 1U << 31});
  }
  return parsed;
}

SharedReceiveQueue::SharedReceiveQueue(Context& context, uint64_t user_handle,
                                       std::shared_ptr<ProtectionDomain> pd, std::shared_ptr<Pages> pages,
                                       uint32_t stride, DoorbellRecord record)
    : EventSource(context, user_handle),
      pd_(std::move(pd)),
      pages_(std::move(pages)),
      stride_(stride),
      record_(std::move(record)) {}

// The entries form a linked list, and the doorbell record counts those that have been posted.
std::optional<Receive> SharedReceiveQueue::take() {
  const auto posted = [&] { return static_cast<uint16_t>(record_.word(0) - taken_); };
  if (posted() <= limit) record_.fetch();
  if (posted() == 0) return std::nullopt;

  std::vector<std::byte> entry(stride_);
  pages_->read(uint64_t{next_} * stride_, entry);
  mlx5_wqe_srq_next_seg link;
  std::memcpy(&link, entry.data(), sizeof link);
  Receive receive{next_, parse_segments(std::span{entry}.subspan(sizeof link))};
  next_ = static_cast<uint16_t>(be16toh(link.next_wqe_index) % entries());
  ++taken_;
  if (posted() < limit) {
    limit = 0;
    raise(IBV_EVENT_SRQ_LIMIT_REACHED);
  }
  return receive;
}

}  // namespace connectx
