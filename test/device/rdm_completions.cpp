// SPDX-License-Identifier: BSD-2-Clause
#include <cstring>

#include "test/device/rdm_fixture.hpp"

namespace rdm_test {
namespace {

using Levels = RdmPair;
using Queues = RdmTest;
using Counters = RdmTest;

TEST_F(Levels, EachLevelCompletesOnEveryPath) {
  for (const uint64_t level :
       {FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE, FI_MATCH_COMPLETE}) {
    for_each_path([&](size_t size, bool expected) {
      const auto [sent, received] =
          post_both(a, b, {.size = size, .tag = 1, .flags = level}, {.size = size, .tag = 1}, expected);
      expect_delivered(sent, received);
    });
  }
}

TEST_F(Levels, InjectAndTransmitNeedNothingOfTheReceiver) {
  flush(a, b);
  b.paused = true;
  std::array sent{&a.send(b, {.flags = FI_INJECT_COMPLETE}), &a.send(b, {.flags = FI_TRANSMIT_COMPLETE}),
                  &a.send(b, {.size = eager_size, .flags = FI_TRANSMIT_COMPLETE})};
  for (Transfer* one : sent) succeed(*one);
  b.paused = false;
  for (Transfer* one : sent) expect_received(*one, b.receive({.size = one->size()}));
}

TEST_F(Levels, TransmitWaitsForTheConnection) {
  b.paused = true;
  Transfer& sent = a.send(b, {.flags = FI_TRANSMIT_COMPLETE});
  linger();
  EXPECT_TRUE(sent.completions.empty());
  b.paused = false;
  expect_delivered(sent, b.receive());
}

TEST_F(Levels, DeliveryMeansThatTheBytesAreInPlace) {
  flush(a, b);
  for (const size_t size : one_of_each) {
    Transfer& received = b.receive({.size = size});
    b.paused = true;
    Transfer& sent = a.send(b, {.size = size, .flags = FI_DELIVERY_COMPLETE});
    linger();
    EXPECT_TRUE(sent.completions.empty()) << size;
    b.paused = false;
    succeed(sent);
    EXPECT_TRUE(received.holds(sent.payload())) << size;
  }
}

TEST_F(Levels, MatchWaitsForTheReceive) {
  for (const size_t size : one_of_each) {
    Transfer& sent = a.send(b, {.size = size, .tag = 1, .flags = FI_MATCH_COMPLETE});
    flush(a, b);
    flush(b, a);
    EXPECT_TRUE(sent.completions.empty()) << size;
    expect_delivered(sent, b.receive({.size = size, .tag = 1}));
  }
}

TEST_F(Levels, TheDefaultLevelComesFromTheEndpoint) {
  Node& careful = add({.tx_flags = FI_DELIVERY_COMPLETE});
  flush(careful, b);
  Transfer& received = b.receive();
  Transfer& sent = careful.filled(inline_size);
  b.paused = true;
  careful.post(
      [&] { return fi_send(careful.ep(), sent.data(), sent.size(), nullptr, careful.address_of(b), &sent); });
  linger();
  EXPECT_TRUE(sent.completions.empty());
  b.paused = false;
  expect_delivered(sent, received);
}

TEST_F(Queues, SelectiveCompletionReportsOnlyWhatIsAskedFor) {
  Node& a = add({.bind_flags = FI_SELECTIVE_COMPLETION});
  Node& b = add({.bind_flags = FI_SELECTIVE_COMPLETION});
  std::vector<Posted> silent;
  for_each_path([&](size_t size, bool expected) {
    silent.push_back(post_both(a, b, {.size = size}, {.size = size}, expected));
    const auto [sent, received] = post_both(a, b, {.size = size, .flags = FI_COMPLETION},
                                            {.size = size, .flags = FI_COMPLETION}, expected);
    expect_delivered(sent, received);
  });
  linger();
  for (const auto& [sent, received] : silent) {
    EXPECT_TRUE(received.holds(sent.payload()));
    EXPECT_EQ(sent.completions.size() + received.completions.size(), 0U);
  }
  EXPECT_EQ(next(post_both(a, b, {}, {.size = 1}, true).received).err, FI_ETRUNC);
}

TEST_F(Queues, SelectiveCompletionFollowsTheDefaultFlags) {
  Node& a =
      add({.bind_flags = FI_SELECTIVE_COMPLETION, .tx_flags = FI_COMPLETION, .rx_flags = FI_COMPLETION});
  const fi_addr_t self = a.address_of(a);
  Transfer& overridden = a.send(a);
  Transfer& sent = a.filled(inline_size);
  std::array received{&a.blank(inline_size), &a.blank(inline_size)};
  a.post([&] { return fi_send(a.ep(), sent.data(), inline_size, nullptr, self, &sent); });
  for (Transfer* one : received)
    a.post([&] { return fi_recv(a.ep(), one->data(), inline_size, nullptr, self, one); });
  expect_received(overridden, *received[0]);
  expect_delivered(sent, *received[1]);
  EXPECT_TRUE(overridden.completions.empty());
}

TEST_F(Queues, ACqOfOneEntryGrows) {
  Node& a = add({.cq_size = 1});
  Node& b = add({.cq_size = 1});
  flush(a, b);
  a.paused = b.paused = true;
  std::vector<Posted> all;
  for (size_t i = 0; i < 300; ++i) {
    all.push_back(post_both(a, b, {}, {.size = i % 10 == 0 ? 1 : inline_size}, true));
    // Reading no entries makes progress and takes nothing out.
    for (Node* node : {&a, &b}) fi_cq_read(node->cq(), nullptr, 0);
  }
  a.paused = b.paused = false;
  for (const auto& [sent, received] : all) {
    succeed(sent);
    EXPECT_EQ(next(received).err, received.size() == 1 ? FI_ETRUNC : 0);
    EXPECT_TRUE(received.holds(sent.payload()));
  }
}

TEST_F(Queues, EachFormatWritesItsOwnFieldsAndNoMore) {
  for (const auto& [format, size] : {std::pair{FI_CQ_FORMAT_CONTEXT, sizeof(fi_cq_entry)},
                                     {FI_CQ_FORMAT_MSG, sizeof(fi_cq_msg_entry)},
                                     {FI_CQ_FORMAT_DATA, sizeof(fi_cq_data_entry)},
                                     {FI_CQ_FORMAT_TAGGED, sizeof(fi_cq_tagged_entry)}}) {
    Node& node = add({.bind_cq = false});
    fid_cq* sends = node.add_cq(FI_TRANSMIT, {.format = FI_CQ_FORMAT_CONTEXT});
    fid_cq* receives = node.add_cq(FI_RECV, {.format = format});
    node.enable();
    fi_cq_entry send_entry{};
    const auto read_one = [&](fid_cq* cq, void* into) {
      until("an entry", [&] { return fi_cq_read(cq, into, 1) == 1; });
    };
    Transfer& received = node.receive({.tag = 3});
    Transfer& sent = node.filled(inline_size);
    node.post([&, self = node.address_of(node)] {
      fi_cq_read(sends, nullptr, 0);
      return node.try_send(self, {.tag = 3, .flags = FI_REMOTE_CQ_DATA, .data = 9}, sent);
    });
    fi_cq_tagged_entry entry{};
    read_one(receives, &entry);
    read_one(sends, &send_entry);
    EXPECT_EQ(send_entry.op_context, &sent);
    fi_cq_tagged_entry expected{&received, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA, inline_size, entry.buf, 9,
                                3};
    std::memset(reinterpret_cast<char*>(&expected) + size, 0, sizeof expected - size);
    EXPECT_EQ(std::memcmp(&entry, &expected, sizeof entry), 0) << "format " << format;
  }
}

TEST_F(Queues, AnErrorBlocksReadsUntilItIsTaken) {
  Node& a = add();
  fi_cq_tagged_entry entry{};
  fi_cq_err_entry error{};
  EXPECT_EQ(fi_cq_readerr(a.cq(), &error, 0), -FI_EAGAIN);
  Transfer& received = a.receive();
  ASSERT_EQ(fi_cancel(&a.ep()->fid, &received), 0);
  for (int i = 0; i < 2; ++i) EXPECT_EQ(fi_cq_read(a.cq(), &entry, 1), -FI_EAVAIL);
  EXPECT_EQ(fi_cq_readerr(a.cq(), &error, 0), 1);
  EXPECT_EQ(error.op_context, &received);
  EXPECT_NE(fi_cq_strerror(a.cq(), error.prov_errno, error.err_data, nullptr, 0), nullptr);
  EXPECT_EQ(fi_cq_read(a.cq(), &entry, 1), -FI_EAGAIN);
}

TEST_F(Counters, CountEveryMessageAndEveryError) {
  Node& a = add({.bind_flags = FI_SELECTIVE_COMPLETION, .enable = false});
  Node& b = add({.enable = false});
  fid_cntr* sends = a.add_counter(FI_SEND);
  fid_cntr* receives = b.add_counter(FI_RECV);
  a.enable();
  b.enable();
  for (const size_t size : one_of_each) {
    const auto [sent, received] = post_both(a, b, {.size = size}, {.size = size}, true);
    expect_received(sent, received);
  }
  a.post([&] { return fi_inject(a.ep(), "too long", 8, a.address_of(b)); });
  EXPECT_EQ(next(b.receive({.size = 1})).err, FI_ETRUNC);
  until("five sends", [&] { return fi_cntr_read(sends) >= 5; });
  linger();
  EXPECT_EQ(std::tuple(fi_cntr_read(sends), fi_cntr_readerr(sends)), std::tuple(5, 0));
  EXPECT_EQ(std::tuple(fi_cntr_read(receives), fi_cntr_readerr(receives)), std::tuple(4, 1));
}

TEST_F(Counters, CanBeSetAndAddedTo) {
  fid_cntr* counter = add().add_counter(0);
  EXPECT_EQ(fi_cntr_set(counter, 40) | fi_cntr_add(counter, 2), 0);
  EXPECT_EQ(fi_cntr_wait(counter, 42, 0), 0);
  EXPECT_EQ(fi_cntr_wait(counter, 43, 20), -FI_ETIMEDOUT);
  EXPECT_EQ(fi_cntr_seterr(counter, 5) | fi_cntr_adderr(counter, 2), 0);
  EXPECT_EQ(std::tuple(fi_cntr_read(counter), fi_cntr_readerr(counter)), std::tuple(42, 7));
}

TEST_F(Counters, WaitingMakesProgressAndEndsAtAnError) {
  Node& a = add({.enable = false});
  fid_cntr* counter = a.add_counter(FI_SEND | FI_RECV);
  a.enable();
  Transfer& received = a.receive({.size = rendezvous_size});
  Transfer& sent = a.send(a, {.size = rendezvous_size});
  EXPECT_EQ(fi_cntr_wait(counter, 2, 20'000), 0);
  EXPECT_TRUE(received.holds(sent.payload()));
  a.receive({.size = 1});
  a.send(a, {.size = rendezvous_size});
  EXPECT_EQ(fi_cntr_wait(counter, 100, 20'000), -FI_EAVAIL);
}

}  // namespace
}  // namespace rdm_test
