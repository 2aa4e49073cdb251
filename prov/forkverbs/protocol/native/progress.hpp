// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "protocol/native/worker.hpp"

// The fast path of progress: the end of a transmit that has no operation, and an eager frame that fits a
// posted receive. Their completions go to a sink, and all others go to the Reporter.
//
// A sink has has_room(), transmitted(), received(), which also fills the receive's buffer, and keep_order()
// for after anything else may have been reported.
namespace forkverbs::protocol::native {

// Each of its functions changes nothing unless it succeeds.
template <class Sink>
class Worker::FastPath {
 public:
  using Owner = Worker;

  FastPath(Worker& worker, Sink& sink) noexcept : worker_{worker}, sink_{sink} {}

  bool has_room() const noexcept { return sink_.has_room(); }
  void after_slow_path() noexcept { sink_.keep_order(); }

  [[gnu::always_inline]] bool on_sent(const transport::Cookie& cookie) noexcept {
    if ((cookie.flags & FI_COMPLETION) == 0) [[unlikely]]
      return false;
    sink_.transmitted(cookie.pointer, cookie.flags);
    return true;
  }

  // With its flags known, a frame's layout is too.
  [[gnu::always_inline]] bool on_frame(Channel& channel, Bytes frame) noexcept {
    const unsigned type_and_flags = *reinterpret_cast<const wire::U16*>(frame.data());
    const auto is_eager_with = [=](unsigned flags) {
      return type_and_flags == (static_cast<unsigned>(wire::Type::eager) | flags << 8U);
    };
    Connection& connection = Connection::of(channel);
    if (is_eager_with(wire::tagged_flag)) [[likely]]
      return match<wire::tagged_flag>(connection, frame);
    if (is_eager_with(wire::tagged_flag | wire::data_flag))
      return match<wire::tagged_flag | wire::data_flag>(connection, frame);
    return is_eager_with(0) && match<0>(connection, frame);
  }

 private:
  template <uint8_t flags>
  [[gnu::always_inline]] bool match(Connection& connection, Bytes frame) noexcept {
    constexpr size_t head_length = wire::eager_head_length(flags);
    if (!connection.is_settled() || frame.size() < head_length) [[unlikely]]
      return false;
    const Envelope envelope = Eager::load_head(frame, flags);
    const fi_addr_t source = connection.peer().index;
    Inbox& inbox = worker_.inbox_;
    Receive* posted = inbox.find(envelope, source);
    if (posted == nullptr || !inbox.is_fast(*posted, envelope.length, source)) [[unlikely]]
      return false;
    connection.flow().received(reinterpret_cast<const wire::Header*>(frame.data())->credits);
    sink_.received(inbox.end_fast(*posted, envelope), source, frame.data() + head_length);
    if (connection.flow().should_return()) [[unlikely]]
      worker_.dispatcher_.return_credits(connection);
    return true;
  }

  Worker& worker_;
  Sink& sink_;
};

template <class Sink>
[[gnu::always_inline]] inline void Worker::progress(Sink& sink) noexcept {
  FastPath<Sink> fast_path{*this, sink};
  transport_.progress(fast_path);
}

}  // namespace forkverbs::protocol::native
