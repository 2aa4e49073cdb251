// SPDX-License-Identifier: BSD-2-Clause
#include <cstring>

#include "test/device/rdm_fixture.hpp"

namespace rdm_test {
namespace {

constexpr uint64_t any_tag = ~uint64_t{0};

class Matching : public RdmPair {
 protected:
  Completion peek(uint64_t tag, uint64_t flags = 0, fi_addr_t from = FI_ADDR_UNSPEC) {
    return next(b.receive({.size = 0, .tag = tag, .from = from, .flags = FI_PEEK | flags, .pieces = 0}));
  }

  // Returns the context that holds the claim, with a buffer for the message.
  Transfer& claim(uint64_t tag, size_t room) {
    Transfer& context = b.blank(room);
    const fi_msg_tagged probe{.addr = FI_ADDR_UNSPEC, .tag = tag, .context = &context};
    b.post([&] { return fi_trecvmsg(b.ep(), &probe, FI_PEEK | FI_CLAIM); });
    EXPECT_EQ(succeed(context).tag, tag);
    return context;
  }
};

TEST_F(Matching, TaggedAndUntaggedMessagesNeverMeet) {
  Transfer& tagged = b.receive({.tag = 0, .ignore = any_tag});
  Transfer& plain_sent = a.send(b);
  expect_delivered(a.send(b, {.tag = 0}), tagged);
  Transfer& tagged_sent = a.send(b, {.tag = 0});
  expect_delivered(plain_sent, b.receive());
  Transfer& plain = b.receive();
  flush(a, b);
  EXPECT_TRUE(plain.completions.empty());
  expect_delivered(tagged_sent, b.receive({.tag = 0}));
}

TEST_F(Matching, EveryBitOfTheTagCounts) {
  std::vector<Transfer*> received;
  for (int bit = 0; bit < 64; ++bit) received.push_back(&b.receive({.tag = uint64_t{1} << bit}));
  for (int bit = 63; bit >= 0; --bit)
    expect_delivered(a.send(b, {.tag = uint64_t{1} << bit}), *received[bit]);
}

TEST_F(Matching, TheReceivePostedFirstWinsWhateverItsMask) {
  const fi_addr_t from_a = b.address_of(a);
  std::vector<Transfer*> received;
  for (int i = 0; i < 24; ++i) {
    // More masks than are worth hashing, each with noise in its ignored bits.
    const uint64_t ignore = i % 3 == 0 ? 0 : uint64_t{0xf} << (i * 2);
    received.push_back(
        &b.receive({.tag = 0x1234 ^ ignore, .ignore = ignore, .from = i % 2 == 0 ? from_a : FI_ADDR_UNSPEC}));
  }
  for (Transfer* one : received) EXPECT_EQ(expect_delivered(a.send(b, {.tag = 0x1234}), *one).tag, 0x1234U);
}

TEST_F(Matching, AMaskedReceiveTakesTheOldestMessageThatFits) {
  std::array sent{&a.send(b, {.tag = 0x21}), &a.send(b, {.tag = 0x13}), &a.send(b, {.tag = 0x12}),
                  &a.send(b, {.tag = 0x13})};
  flush(a, b);
  expect_delivered(*sent[1], b.receive({.tag = 0x10, .ignore = 0xf}));
  expect_delivered(*sent[3], b.receive({.tag = 0x13}));
  expect_delivered(*sent[0], b.receive({.tag = 0, .ignore = any_tag}));
  expect_delivered(*sent[2], b.receive({.tag = 0x10, .ignore = 0xf}));
}

TEST_F(Matching, ADirectedReceiveTakesOnlyItsSource) {
  Node& c = add();
  const fi_addr_t from_a = b.address_of(a);
  const fi_addr_t from_c = b.address_of(c);
  for (const std::optional<uint64_t> tag : {std::optional<uint64_t>{5}, std::optional<uint64_t>{}}) {
    for_each_path([&](size_t size, bool expected) {
      const Send send{.size = size, .tag = tag};
      Transfer& decoy = c.send(b, send);
      flush(c, b);
      const auto [sent, received] =
          post_both(a, b, send, {.size = size, .tag = tag, .from = from_a}, expected);
      EXPECT_EQ(expect_delivered(sent, received).source, from_a);
      EXPECT_EQ(expect_delivered(decoy, b.receive({.size = size, .tag = tag})).source, from_c);
    });
  }
}

TEST_F(Matching, TheSourceIsIgnoredWithoutDirectedReceives) {
  Node& plain = add({.caps = FI_MSG | FI_TAGGED});
  Transfer& received = plain.receive({.from = plain.address_of(b)});
  expect_delivered(a.send(plain), received);
}

TEST_F(Matching, AStrangerIsKnownOnceItIsInserted) {
  EXPECT_EQ(exchange(a, b).source, FI_ADDR_NOTAVAIL);
  Transfer& waiting = a.send(b, {.tag = 1});
  flush(a, b);
  const fi_addr_t from_a = b.address_of(a);
  EXPECT_EQ(expect_delivered(waiting, b.receive({.tag = 1, .from = from_a})).source, from_a);
  EXPECT_EQ(exchange(a, b).source, from_a);
}

TEST_F(Matching, SourceErrorsNameTheStranger) {
  Node& server = add({.caps = usual_caps | FI_SOURCE_ERR});
  for_each_path([&](size_t size, bool expected) {
    Transfer& sent = a.send(server, {.size = size, .tag = 2});
    if (!expected) linger();
    Transfer& received = server.receive({.size = size, .tag = 2});
    const Completion completion = next(received);
    EXPECT_EQ(std::tuple(completion.err, completion.len, completion.tag),
              std::tuple(FI_EADDRNOTAVAIL, size, 2));
    EXPECT_TRUE(completion.error_data == a.name());
    EXPECT_TRUE(received.holds(sent.payload()));
    succeed(sent);
  });
  const fi_addr_t from_a = server.address_of(a);
  EXPECT_EQ(exchange(a, server).source, from_a);
  exchange(server, a);
}

TEST_F(Matching, PeekDescribesAMessageAndLeavesIt) {
  const fi_addr_t from_a = b.address_of(a);
  for (const size_t size : one_of_each) {
    EXPECT_EQ(peek(6).err, FI_ENOMSG);
    Transfer& sent = a.send(b, {.size = size, .tag = 6, .flags = FI_REMOTE_CQ_DATA, .data = 8});
    flush(a, b);
    EXPECT_EQ(peek(7).err, FI_ENOMSG);
    EXPECT_EQ(peek(6, 0, b.address_of(b)).err, FI_ENOMSG);
    for (const fi_addr_t from : {from_a, FI_ADDR_UNSPEC}) {
      const Completion found = peek(6, 0, from);
      EXPECT_EQ(std::tuple(found.err, found.len, found.tag, found.data, found.source),
                std::tuple(0, size, 6, 8, from_a));
      EXPECT_EQ(found.flags, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA);
    }
    expect_delivered(sent, b.receive({.size = size, .tag = 6}));
  }
}

TEST_F(Matching, AClaimedMessageWaitsForItsClaimant) {
  for (const size_t size : one_of_each) {
    std::array sent{&a.send(b, {.size = size, .tag = 6}), &a.send(b, {.size = size, .tag = 6}),
                    &a.send(b, {.size = size, .tag = 6})};
    flush(a, b);
    std::array claims{&claim(6, size), &claim(6, size - 1)};
    expect_delivered(*sent[2], b.receive({.size = size, .tag = 6}));
    EXPECT_EQ(peek(6).err, FI_ENOMSG);
    for (const int i : {1, 0}) b.receive({.tag = 6, .flags = FI_CLAIM}, *claims[i]);
    EXPECT_EQ(expect_delivered(*sent[0], *claims[0]).tag, 6U);
    EXPECT_EQ(next(*claims[1]).err, FI_ETRUNC);
    EXPECT_TRUE(claims[1]->holds(sent[1]->payload()));
    succeed(*sent[1]);
  }
}

TEST_F(Matching, DiscardDropsOneMessageAndFreesItsSender) {
  for (const size_t size : one_of_each) {
    const Send send{.size = size, .tag = 6, .flags = FI_MATCH_COMPLETE};
    std::array sent{&a.send(b, send), &a.send(b, send), &a.send(b, send)};
    flush(a, b);
    EXPECT_EQ(peek(6, FI_DISCARD).err, 0);
    succeed(*sent[0]);
    Transfer& claimed = claim(6, size);
    b.receive({.tag = 6, .flags = FI_CLAIM | FI_DISCARD}, claimed);
    succeed(claimed);
    EXPECT_TRUE(claimed.holds({}));
    succeed(*sent[1]);
    expect_delivered(*sent[2], b.receive({.size = size, .tag = 6}));
    EXPECT_EQ(peek(6, FI_DISCARD).err, FI_ENOMSG);
  }
}

TEST_F(Matching, CancelRemovesOneReceive) {
  const fi_addr_t from_a = b.address_of(a);
  for (const Receive& receive :
       {Receive{}, Receive{.tag = 4}, Receive{.tag = 4, .ignore = 3, .from = from_a}}) {
    std::array received{&b.receive(receive), &b.receive(receive), &b.receive(receive)};
    ASSERT_EQ(fi_cancel(&b.ep()->fid, received[1]), 0);
    const Completion cancelled = next(*received[1]);
    EXPECT_EQ(cancelled.err, FI_ECANCELED);
    EXPECT_EQ(cancelled.flags, FI_RECV | (receive.tag ? FI_TAGGED : FI_MSG));
    for (const int i : {0, 2}) expect_delivered(a.send(b, {.tag = receive.tag}), *received[i]);
    EXPECT_TRUE(received[1]->holds({}));
    // Too late for these: they must not complete again.
    for (Transfer* one : received) fi_cancel(&b.ep()->fid, one);
  }
  flush(a, b);
}

TEST_F(Matching, ACancelledSendEitherArrivesOrSaysSo) {
  for (const size_t size : one_of_each) {
    Transfer& received = b.receive({.size = size});
    Transfer& sent = a.send(b, {.size = size});
    fi_cancel(&a.ep()->fid, &sent);
    const int error = next(sent).err;
    ASSERT_TRUE(error == 0 || error == FI_ECANCELED) << fi_strerror(error);
    expect_received(error == 0 ? sent : a.send(b, {.size = size}), received);
  }
}

class MultiReceive : public RdmPair {
 protected:
  void set_minimum(size_t bytes) {
    ASSERT_EQ(fi_setopt(&b.ep()->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &bytes, sizeof bytes), 0);
  }

  // The buffer must end with these messages, in order, and be released by its last completion alone.
  void expect_consumed_by(Transfer& buffer, const std::vector<Transfer*>& sent) {
    std::vector<Completion> messages;
    for (bool released = false; !released;) {
      const Completion completion = succeed(buffer);
      if ((completion.flags & FI_RECV) != 0) messages.push_back(completion);
      released = (completion.flags & FI_MULTI_RECV) != 0;
    }
    ASSERT_EQ(messages.size(), sent.size());
    std::sort(messages.begin(), messages.end(), [](auto& one, auto& other) { return one.buf < other.buf; });
    for (size_t i = 0; i < sent.size(); ++i) {
      const auto* start = static_cast<std::byte*>(messages[i].buf);
      ASSERT_EQ(messages[i].len, sent[i]->size());
      ASSERT_TRUE(start >= buffer.data() && start + messages[i].len <= buffer.data() + buffer.size());
      EXPECT_EQ(std::memcmp(start, sent[i]->payload().data(), messages[i].len), 0) << "message " << i;
    }
  }
};

TEST_F(MultiReceive, TheMinimumCanBeReadBack) {
  set_minimum(4096);
  size_t minimum = 0;
  size_t length = sizeof minimum;
  ASSERT_EQ(fi_getopt(&b.ep()->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum, &length), 0);
  EXPECT_EQ(minimum, 4096U);
}

// The last message is small, and so is in place before the rendezvous that went ahead of it.
TEST_F(MultiReceive, PacksMessagesAndReleasesTheBufferLast) {
  set_minimum(1000);
  const size_t room = inline_size + eager_size + segmented_size + rendezvous_size + 1100;
  for (const size_t unexpected : {0, 2, 5}) {
    const std::array sizes{inline_size, segmented_size, eager_size, rendezvous_size, size_t{500}};
    std::vector<Transfer*> sent;
    while (sent.size() < unexpected) sent.push_back(&a.send(b, {.size = sizes[sent.size()]}));
    flush(a, b);
    Transfer& buffer = b.receive({.size = room, .flags = FI_MULTI_RECV, .registered = unexpected == 2});
    while (sent.size() < sizes.size()) sent.push_back(&a.send(b, {.size = sizes[sent.size()]}));
    Transfer& beyond = a.send(b);
    expect_consumed_by(buffer, sent);
    expect_delivered(beyond, b.receive());
  }
}

TEST_F(MultiReceive, BuffersAreUsedInTurn) {
  set_minimum(64);
  const Receive two_messages{.size = 160, .flags = FI_MULTI_RECV};
  std::array buffers{&b.receive(two_messages), &b.receive(two_messages)};
  for (Transfer* buffer : buffers)
    expect_consumed_by(*buffer, {&a.send(b, {.size = 64}), &a.send(b, {.size = 64})});
}

TEST_F(MultiReceive, AMessageThatOverrunsTheBufferIsTruncatedAndEndsIt) {
  set_minimum(16);
  Transfer& buffer = b.receive({.size = 100, .flags = FI_MULTI_RECV});
  Transfer& sent = a.send(b, {.size = 150});
  Completion completion = next(buffer);
  EXPECT_EQ(std::tuple(completion.err, completion.len, completion.olen), std::tuple(FI_ETRUNC, 100, 50));
  EXPECT_TRUE(buffer.holds(sent.payload()));
  if ((completion.flags & FI_MULTI_RECV) == 0) completion = next(buffer);
  EXPECT_NE(completion.flags & FI_MULTI_RECV, 0U);
}

TEST_F(MultiReceive, CancelReleasesAPartlyUsedBuffer) {
  set_minimum(16);
  Transfer& buffer = b.receive({.size = 1000, .flags = FI_MULTI_RECV});
  expect_delivered(a.send(b), buffer);
  ASSERT_EQ(fi_cancel(&b.ep()->fid, &buffer), 0);
  const Completion completion = next(buffer);
  EXPECT_EQ(completion.err, FI_ECANCELED);
  EXPECT_NE(completion.flags & FI_MULTI_RECV, 0U);
  exchange(a, b);
}

TEST_F(MultiReceive, TheReleaseIsReportedUnderSelectiveCompletion) {
  Node& quiet = add({.bind_flags = FI_SELECTIVE_COMPLETION});
  Transfer& buffer = quiet.receive({.size = eager_size, .flags = FI_MULTI_RECV});
  Transfer& sent = a.send(quiet, {.size = eager_size});
  EXPECT_NE(succeed(buffer).flags & FI_MULTI_RECV, 0U);
  EXPECT_TRUE(buffer.holds(sent.payload()));
}

}  // namespace
}  // namespace rdm_test
