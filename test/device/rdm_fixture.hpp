// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "fabtests/common/deadline.hpp"
#include "test/device/rdm_node.hpp"

namespace rdm_test {

// Every test also checks that nothing completed twice.
class RdmTest : public testing::Test, public Network {
 protected:
  RdmTest();
  void TearDown() override;

  // Waits for the receive alone, and checks its length and bytes.
  Completion expect_received(const Transfer& sent, Transfer& received);
  // Waits for the send too.
  Completion expect_delivered(Transfer& sent, Transfer& received);
  // One checked message.
  Completion exchange(Node& from, Node& to, size_t size = inline_size);
  // Runs the body for one size of each protocol, with the receive posted before and after the arrival.
  void for_each_path(const std::function<void(size_t size, bool expected)>& body);

  struct Posted {
    Transfer& sent;
    Transfer& received;
  };
  // Posts both sides, so that the message finds its receive or else waits for it.
  Posted post_both(Node& from, Node& to, const Send& send, const Receive& receive, bool expected);
};

class RdmPair : public RdmTest {
 protected:
  Node& a = add();
  Node& b = add();
};

std::string port_of(const fabtests::Address& address);

}  // namespace rdm_test
