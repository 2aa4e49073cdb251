// SPDX-License-Identifier: BSD-2-Clause
// One thread's slow registration holds up no other thread, even on the same endpoint.
#include <future>

#include "fabtests/common/process.hpp"
#include "test/device/buffer_fixture.hpp"
#include "test/device/buffer_stalls.hpp"

namespace buffer_test {
namespace {

using rdm_test::Node;
using rdm_test::Transfer;

constexpr uint64_t slow_tag = 7;

class SlowRegistration : public testing::Test {
 protected:
  // Stalls `call` as it registers, and meanwhile does all else. A stall gives up when its patience runs out,
  // so whatever had to wait for the registration ends after the stall has.
  void overtake(const std::function<ssize_t()>& call) {
    std::future<ssize_t> slow;
    const Stall stall{Call::registration};
    slow = std::async(std::launch::async, call);
    stall.await_thread();

    const Place other;
    for (const uint64_t access : {local_access, any_access})
      Region{subject.domain(), other.body().data, page, access}.close();
    ASSERT_TRUE(stall.is_holding()) << "a registration waited";
    for (const size_t size : {size_t{64}, pinned_size}) {
      for (const Way way : {Way::send, Way::receive}) conversation.transfer(way, other.first(size));
    }
    ASSERT_TRUE(stall.is_holding()) << "a message waited";
    conversation.flush(conversation.add(), subject);
    conversation.flush(subject, conversation.add({.sibling = &subject}));
    ASSERT_TRUE(stall.is_holding()) << "a connection waited";
    EXPECT_TRUE(run_in_child([] {}).ok());
    ASSERT_TRUE(stall.is_holding()) << "a fork waited";

    stall.release();
    EXPECT_EQ(slow.get(), 0);
  }

  Conversation conversation;
  Node& subject = conversation.subject;
  Node& peer = conversation.peer;
};

TEST_F(SlowRegistration, OfARegionHoldsUpNothing) {
  const Place place;
  overtake([&] {
    Region{subject.domain(), place.body().data, Place::size}.close();
    return 0;
  });
}

TEST_F(SlowRegistration, ForASendHoldsUpNothing) {
  Transfer& received = peer.receive({.size = pinned_size, .tag = slow_tag, .registered = true});
  Transfer& sent = subject.filled(pinned_size);
  const fi_addr_t to = subject.address_of(peer);
  ASSERT_NO_FATAL_FAILURE(overtake([&] { return subject.try_send(to, {.tag = slow_tag}, sent); }));
  conversation.succeed(received);
  conversation.succeed(sent);
  EXPECT_TRUE(received.holds(sent.payload()));
}

// The message is there already, so the thread that posts the receive is the one that registers its buffer.
TEST_F(SlowRegistration, ForAReceiveHoldsUpNothing) {
  Transfer& sent = peer.send(subject, {.size = pinned_size, .tag = slow_tag, .registered = true});
  conversation.flush(peer, subject);
  Transfer& received = subject.blank(pinned_size);
  ASSERT_NO_FATAL_FAILURE(overtake([&] {
    return fi_trecv(subject.ep(), received.data(), pinned_size, nullptr, FI_ADDR_UNSPEC, slow_tag, 0,
                    &received);
  }));
  conversation.succeed(received);
  conversation.succeed(sent);
  EXPECT_TRUE(received.holds(sent.payload()));
}

}  // namespace
}  // namespace buffer_test
