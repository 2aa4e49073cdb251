// SPDX-License-Identifier: BSD-2-Clause
#include "test/device/rdm_fixture.hpp"

#include <netinet/in.h>

#include <cstring>

namespace rdm_test {

RdmTest::RdmTest() {
  fabtests::set_patience(10);
}

void RdmTest::TearDown() {
  for (const Node& node : nodes_) EXPECT_EQ(node.surplus_completions(), 0U);
  while (!nodes_.empty()) nodes_.pop_back();
}

Completion RdmTest::expect_received(const Transfer& sent, Transfer& received) {
  const Completion completion = succeed(received);
  EXPECT_EQ(completion.len, sent.size());
  EXPECT_TRUE(received.holds(sent.payload())) << "wrong bytes in a message of " << sent.size();
  return completion;
}

Completion RdmTest::expect_delivered(Transfer& sent, Transfer& received) {
  const Completion completion = expect_received(sent, received);
  succeed(sent);
  return completion;
}

Completion RdmTest::exchange(Node& from, Node& to, size_t size) {
  const Posted posted = post_both(from, to, {.size = size}, {.size = size}, true);
  return expect_delivered(posted.sent, posted.received);
}

void RdmTest::for_each_path(const std::function<void(size_t, bool)>& body) {
  for (const size_t size : one_of_each) {
    for (const bool expected : {true, false}) {
      SCOPED_TRACE(testing::Message() << size << " bytes, " << (expected ? "expected" : "unexpected"));
      body(size, expected);
    }
  }
}

RdmTest::Posted RdmTest::post_both(Node& from, Node& to, const Send& send, const Receive& receive,
                                   bool expected) {
  if (expected) {
    Transfer& received = to.receive(receive);
    return {from.send(to, send), received};
  }
  Transfer& sent = from.send(to, send);
  flush(from, to);
  return {sent, to.receive(receive)};
}

std::string port_of(const fabtests::Address& address) {
  sockaddr_in inet{};
  std::memcpy(&inet, address.bytes, sizeof inet);
  return std::to_string(ntohs(inet.sin_port));
}

}  // namespace rdm_test
