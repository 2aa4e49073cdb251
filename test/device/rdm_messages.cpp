// SPDX-License-Identifier: BSD-2-Clause
#include <random>

#include "test/device/rdm_fixture.hpp"

namespace rdm_test {
namespace {

using Messages = RdmPair;

constexpr uint64_t wide_tag = 0xfedc'ba98'7654'3210;
constexpr uint64_t wide_data = 0x8877'6655'4433'2211;

// Each limit, less each length that a header can have, and one byte either side.
std::vector<size_t> sizes_around_the_limits() {
  std::vector<size_t> sizes{0, 1, 2, 1 << 20};
  for (const size_t limit : {192, 256, 8192, 16384, 65536}) {
    for (const size_t header : {0, 8, 16, 24}) {
      for (const size_t size : {limit - header, limit - header + 1}) sizes.push_back(size);
    }
    sizes.push_back(limit - 1);
  }
  return sizes;
}

TEST_F(Messages, EverySizeAroundTheLimits) {
  size_t turn = 0;
  for (const size_t size : sizes_around_the_limits()) {
    for (const std::optional<uint64_t> tag : {std::optional<uint64_t>{}, std::optional{wide_tag}}) {
      SCOPED_TRACE(testing::Message() << size << " bytes, tagged " << tag.has_value());
      const auto [sent, received] = post_both(a, b, {.size = size, .tag = tag, .registered = turn % 5 == 0},
                                              {.size = size + turn % 7, .tag = tag}, turn % 3 != 0);
      const Completion completion = expect_received(sent, received);
      const uint64_t kind = tag ? FI_TAGGED : FI_MSG;
      EXPECT_EQ(completion.flags, FI_RECV | kind);
      EXPECT_EQ(completion.tag, tag.value_or(0));
      EXPECT_EQ(succeed(sent).flags, FI_SEND | kind);
      ++turn;
    }
  }
}

TEST_F(Messages, EverySmallSize) {
  std::vector<Posted> all;
  for (size_t size = 0; size <= 300; ++size) {
    all.push_back(post_both(a, b, {.size = size, .tag = size, .flags = FI_REMOTE_CQ_DATA, .data = size},
                            {.size = size, .tag = size}, true));
  }
  for (const auto& [sent, received] : all) EXPECT_EQ(expect_delivered(sent, received).data, sent.size());
}

TEST_F(Messages, WithAndWithoutDescriptors) {
  for_each_path([&](size_t size, bool expected) {
    for (const int sides : {0, 1, 2, 3}) {
      const auto [sent, received] = post_both(a, b, {.size = size, .registered = (sides & 1) != 0},
                                              {.size = size, .registered = (sides & 2) != 0}, expected);
      expect_delivered(sent, received);
    }
  });
}

TEST_F(Messages, ScatterAndGather) {
  const size_t most = std::min(a.info().tx_attr->iov_limit, b.info().rx_attr->iov_limit);
  ASSERT_GE(most, 3U);
  for_each_path([&](size_t size, bool expected) {
    for (const auto& [gather, scatter] : {std::pair{most, size_t{1}}, {1, most}, {most, 3}, {2, most}}) {
      const bool registered = scatter != 3 && expected;
      const auto [sent, received] =
          post_both(a, b, {.size = size, .tag = 1, .pieces = gather, .registered = registered},
                    {.size = size + 9, .tag = 1, .pieces = scatter, .registered = registered}, expected);
      expect_delivered(sent, received);
    }
  });
}

TEST_F(Messages, EmptyPiecesAndEmptyLists) {
  for (const auto& [size, pieces] : {std::pair<size_t, size_t>{2, 4}, {0, 4}, {0, 0}}) {
    const auto [sent, received] =
        post_both(a, b, {.size = size, .pieces = pieces}, {.size = size, .pieces = pieces}, true);
    expect_delivered(sent, received);
  }
}

TEST_F(Messages, EveryFormOfUntaggedCall) {
  const fi_addr_t to = a.address_of(b);
  for (const size_t size : one_of_each) {
    std::array out{&a.filled(size), &a.filled(size, 2), &a.filled(size)};
    std::array in{&b.blank(size), &b.blank(size, 3)};
    b.post([&] { return fi_recv(b.ep(), in[0]->data(), size, nullptr, FI_ADDR_UNSPEC, in[0]); });
    b.post([&] { return fi_recvv(b.ep(), in[1]->iov(), nullptr, 3, FI_ADDR_UNSPEC, in[1]); });
    a.post([&] { return fi_send(a.ep(), out[0]->data(), size, nullptr, to, out[0]); });
    a.post([&] { return fi_sendv(a.ep(), out[1]->iov(), nullptr, 2, to, out[1]); });
    a.post([&] { return fi_senddata(a.ep(), out[2]->data(), size, nullptr, 77, to, out[2]); });
    for (const int i : {0, 1}) EXPECT_EQ(expect_delivered(*out[i], *in[i]).flags, FI_MSG | FI_RECV);
    EXPECT_EQ(expect_delivered(*out[2], b.receive({.size = size})).data, 77U);
  }
}

TEST_F(Messages, EveryFormOfTaggedCall) {
  const fi_addr_t to = a.address_of(b);
  for (const size_t size : one_of_each) {
    std::array out{&a.filled(size), &a.filled(size, 2), &a.filled(size)};
    std::array in{&b.blank(size), &b.blank(size, 3)};
    b.post([&] { return fi_trecvv(b.ep(), in[1]->iov(), nullptr, 3, FI_ADDR_UNSPEC, 0x21, 0xf, in[1]); });
    b.post([&] { return fi_trecv(b.ep(), in[0]->data(), size, nullptr, FI_ADDR_UNSPEC, 0x11, 0xf, in[0]); });
    a.post([&] { return fi_tsend(a.ep(), out[0]->data(), size, nullptr, to, 0x12, out[0]); });
    a.post([&] { return fi_tsendv(a.ep(), out[1]->iov(), nullptr, 2, to, 0x22, out[1]); });
    a.post([&] { return fi_tsenddata(a.ep(), out[2]->data(), size, nullptr, 77, to, 0x32, out[2]); });
    EXPECT_EQ(expect_delivered(*out[0], *in[0]).tag, 0x12U);
    EXPECT_EQ(expect_delivered(*out[1], *in[1]).tag, 0x22U);
    EXPECT_EQ(expect_delivered(*out[2], b.receive({.size = size, .tag = 0x32})).data, 77U);
  }
}

// The first round finds no connection, and so has to queue a copy.
TEST_F(Messages, InjectTakesTheBytesAtOnceAndNeverCompletes) {
  const fi_addr_t to = a.address_of(b);
  const size_t most = a.info().tx_attr->inject_size;
  ASSERT_GE(most, 192U);
  for (const size_t size : {most, size_t{0}, size_t{1}, size_t{192}, most}) {
    std::array out{&a.filled(size), &a.filled(size), &a.filled(size), &a.filled(size)};
    a.post([&] { return fi_inject(a.ep(), out[0]->data(), size, to); });
    a.post([&] { return fi_injectdata(a.ep(), out[1]->data(), size, 5, to); });
    a.post([&] { return fi_tinject(a.ep(), out[2]->data(), size, to, wide_tag); });
    a.post([&] { return fi_tinjectdata(a.ep(), out[3]->data(), size, 6, to, wide_tag); });
    for (Transfer* sent : out) sent->reuse();
    expect_received(*out[0], b.receive({.size = size}));
    EXPECT_EQ(expect_received(*out[1], b.receive({.size = size})).data, 5U);
    expect_received(*out[2], b.receive({.size = size, .tag = wide_tag}));
    EXPECT_EQ(expect_received(*out[3], b.receive({.size = size, .tag = wide_tag})).data, 6U);
  }
  flush(a, b);
  EXPECT_TRUE(a.events.empty());
}

TEST_F(Messages, TheInjectFlagTakesTheBytesAtOnceAndStillCompletes) {
  const size_t size = a.info().tx_attr->inject_size;
  for (const uint64_t level : {FI_DELIVERY_COMPLETE, FI_TRANSMIT_COMPLETE, FI_MATCH_COMPLETE, FI_MORE}) {
    Transfer& sent = a.send(b, {.size = size, .flags = FI_INJECT | level, .pieces = 2, .registered = true});
    sent.reuse();
    flush(a, b);
    expect_delivered(sent, b.receive({.size = size}));
  }
}

TEST_F(Messages, RemoteCqData) {
  ASSERT_EQ(a.info().domain_attr->cq_data_size, 8U);
  for_each_path([&](size_t size, bool expected) {
    for (const uint64_t data : {wide_data, uint64_t{0}}) {
      const auto [sent, received] =
          post_both(a, b, {.size = size, .tag = 3, .flags = FI_REMOTE_CQ_DATA, .data = data},
                    {.size = size, .tag = 3}, expected);
      const Completion completion = expect_delivered(sent, received);
      EXPECT_EQ(completion.flags, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA);
      EXPECT_EQ(completion.data, data);
    }
  });
}

TEST_F(Messages, TruncationReportsWhatWasLostAndHarmsNothingElse) {
  for_each_path([&](size_t size, bool expected) {
    for (const size_t room : {size_t{0}, size_t{7}, size / 2, size - 1}) {
      const auto [sent, received] =
          post_both(a, b, {.size = size, .tag = 9, .flags = FI_REMOTE_CQ_DATA, .data = 4},
                    {.size = room, .tag = 8, .ignore = 1, .pieces = 1 + room % 2}, expected);
      const Completion completion = next(received);
      EXPECT_EQ(std::tuple(completion.err, completion.len, completion.olen, completion.tag, completion.data),
                std::tuple(FI_ETRUNC, room, size - room, 9, 4));
      EXPECT_EQ(completion.flags, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA);
      EXPECT_TRUE(received.holds(sent.payload()));
      succeed(sent);
    }
  });
}

TEST_F(Messages, MoreDelaysNothingPastTheLastCall) {
  flush(a, b);
  std::vector<Posted> all;
  for (size_t i = 0; i < 150; ++i) {
    const size_t size = i % 25 == 0 ? one_of_each.begin()[i / 25 % 4] : i;
    const uint64_t more = i < 149 ? FI_MORE : 0;
    all.push_back(post_both(a, b, {.size = size, .flags = more}, {.size = size, .flags = more}, true));
  }
  for (const auto& [sent, received] : all) expect_delivered(sent, received);
}

TEST_F(Messages, MoreIsEndedByACallForAnotherPeer) {
  Node& c = add();
  flush(a, b);
  flush(a, c);
  const Posted first = post_both(a, b, {.flags = FI_MORE}, {}, true);
  const Posted last = post_both(a, c, {}, {}, true);
  a.paused = true;
  expect_received(first.sent, first.received);
  expect_received(last.sent, last.received);
}

TEST_F(Messages, MatchingKeepsSendOrderAcrossSizes) {
  std::mt19937 random{7};
  for (const size_t posted_first : {40, 0, 20}) {
    std::vector<Transfer*> sent;
    std::vector<Transfer*> received;
    const auto receive = [&] { received.push_back(&b.receive({.size = rendezvous_size, .tag = 1})); };
    while (received.size() < posted_first) receive();
    while (sent.size() < 40) {
      sent.push_back(&a.send(b, {.size = one_of_each.begin()[random() % 4], .tag = 1}));
    }
    flush(a, b);
    while (received.size() < 40) receive();
    for (size_t i = 0; i < 40; ++i) expect_delivered(*sent[i], *received[i]);
  }
}

TEST_F(Messages, AReceivePostedWhileItsMessageArrives) {
  flush(a, b);
  for (int polls = 0; polls < 6; ++polls) {
    // Leaves too few credits for all the segments, so that some wait at the sender.
    std::vector<Transfer*> sent(12);
    for (Transfer*& one : sent) one = &a.send(b, {.size = 60'000});
    for (int i = 0; i < polls; ++i) b.poll();
    std::vector<Transfer*> received(sent.size());
    for (Transfer*& one : received) one = &b.receive({.size = 60'000});
    for (size_t i = 0; i < sent.size(); ++i) expect_delivered(*sent[i], *received[i]);
  }
}

TEST_F(Messages, TheSourceIsFreeOnceTheSendCompletes) {
  for (const size_t size : one_of_each) {
    for (const bool registered : {false, true}) {
      Transfer& received = b.receive({.size = size});
      Transfer& sent = a.send(b, {.size = size, .flags = FI_INJECT_COMPLETE, .registered = registered});
      succeed(sent);
      sent.reuse();
      expect_received(sent, received);
    }
  }
}

// Kernels before 6.2 refuse to pin a shared mapping that is read-only, as a mapped file often is.
TEST_F(Messages, ReadOnlyMemoryCanBeSent) {
  for (const int sharing : {MAP_PRIVATE, MAP_SHARED}) {
    for (const size_t size : one_of_each) {
      const fabtests::Mapping pages{size, sharing};
      Transfer& sent = a.filled(size);
      std::copy(sent.payload().begin(), sent.payload().end(), reinterpret_cast<std::byte*>(pages.data()));
      ASSERT_EQ(mprotect(pages.data(), size, PROT_READ), 0);
      a.post([&] { return fi_send(a.ep(), pages.data(), size, nullptr, a.address_of(b), &sent); });
      expect_delivered(sent, b.receive({.size = size}));
    }
  }
}

}  // namespace
}  // namespace rdm_test
