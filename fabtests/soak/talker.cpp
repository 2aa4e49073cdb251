// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/soak/talker.hpp"

#include <rdma/fi_tagged.h>

#include <bit>
#include <span>

#include "fabtests/common/sleep.hpp"

namespace fabtests::soak {

Talker::Talker(Ledger& ledger, Label first, Endpoint& endpoint, const Buffer& standing)
    : ledger_(ledger),
      next_(first),
      endpoint_(endpoint),
      standing_(standing),
      random_(ledger.pattern_of(first, 0)) {
  if (is_rdm()) ledger.stream_of(first).address = endpoint.name();
}

// Each power of two is as likely as the next, and a quarter of the sizes lie within a byte of one.
size_t Talker::draw_size(size_t most) {
  const size_t scale = size_t{1} << random_() % (std::bit_width(most) + 1);
  return std::min(most, random_() % 4 == 0 ? scale + random_() % 3 - 1 : random_() % scale);
}

// Its first half is sent from, and its second half received into.
Slice Talker::choose_memory() {
  constexpr unsigned bursts_per_fresh_one = 16;
  // A lane starts with one, since the first large message starts the registration cache at both ends.
  const bool starts_lane = next_.sequence == 0 && !is_for_children(next_.seat);
  if (!starts_lane && random_() % bursts_per_fresh_one != 0) return standing_.slice();
  fresh_.emplace(2 * std::min(largest_message, room << random_() % 6));
  // An RDM endpoint registers for itself.
  if (is_rdm()) return fresh_->slice();
  return fresh_region_.emplace(endpoint_.domain(), fresh_->data(), fresh_->size()).slice();
}

void Talker::start_burst() {
  const Slice memory = choose_memory();
  const size_t half = memory.size / 2;
  burst_size_ = 1 + random_() % longest_burst;
  size_t used = 0;
  for (Message& message : std::span(burst_).first(burst_size_)) {
    const size_t size = fresh_ && used == 0 ? half - draw_size(half / 2) : draw_size(half - used);
    message = {next_, memory.part(used, size), memory.part(half + used, size), {}, {}};
    fill_pattern(message.out, ledger_.pattern_of(next_, size));
    post(message);
    ++next_.sequence;
    used += size;
  }
}

void Talker::post(Message& message) {
  auto& [label, out, in, send, echo] = message;
  if (!is_rdm()) {
    endpoint_.post_receive(echo, in);
    return endpoint_.post_send(send, out);
  }
  // Any sequence number matches, so that an echo that is out of order shows.
  check(fi_trecv(endpoint_.get(), in.data, in.size, in.desc, FI_ADDR_UNSPEC, label.tag(), UINT32_MAX, &echo),
        "fi_trecv");
  check(fi_tsend(endpoint_.get(), out.data, out.size, out.desc, endpoint_.peer(), label.tag(), &send),
        "fi_tsend");
}

void Talker::finish_burst() {
  const std::span messages = std::span(burst_).first(burst_size_);
  for (Message& message : messages) {
    check(-await_asleep(endpoint_, message.send, "a send"), "a send");
    ++ledger_.stream_of(message.label).confirmed;
    ++ledger_.sent;
  }
  for (Message& message : messages) {
    check(-await_asleep(endpoint_, message.echo, "an echo"), "an echo");
    require(!is_rdm() || message.echo.tag == message.label.tag(), "an echo was lost, repeated or reordered");
    require(message.echo.length == message.in.size, "an echo has the wrong length");
    check_pattern(message.in, ledger_.pattern_of(message.label, message.in.size), "an echo");
    ++ledger_.received;
    ledger_.bytes += message.in.size;
  }
  fresh_region_.reset();
  fresh_.reset();
}

}  // namespace fabtests::soak
