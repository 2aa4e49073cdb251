// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <gtest/gtest.h>

#include <string>

#include "base/address_forms.hpp"
#include "provider/hints.hpp"

namespace forkverbs::provider {

inline constexpr int key_modes = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;

inline SocketAddress address(const std::string& text) {
  const auto parsed =
      parse_socket_address(text.find("://") == std::string::npos ? "fi_sockaddr://" + text : text);
  EXPECT_TRUE(parsed) << text;
  return parsed.value_or(SocketAddress{});
}

// A RoCE port whose limits all differ, so that a test can tell which one was used.
inline Port example_port(const std::string& name = "mlx5_0") {
  Port port{.device_name = name, .fabric_name = "IB-0xfe80000000000000", .inline_limits = {828, 956}};
  port.device.max_qp = 1000;
  port.device.max_qp_wr = 8192;
  port.device.max_sge = 30;
  port.device.max_cq = 2000;
  port.device.max_mr = 3000;
  port.device.max_srq = 500;
  port.device.max_srq_wr = 8191;
  port.device.max_srq_sge = 29;
  port.device.atomic_cap = IBV_ATOMIC_HCA;
  port.link.active_mtu = IBV_MTU_1024;
  port.link.max_msg_sz = 1 << 30;
  port.link.link_layer = IBV_LINK_LAYER_ETHERNET;
  port.gid = {0xfe, 0x80, 0, 0, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, static_cast<uint8_t>(name.back())};
  port.pkey = 0xffff;
  return port;
}

// Hints that accept every mode, and ask for nothing.
inline Hints open_hints(uint64_t flags = 0) {
  return Hints{FI_VERSION(1, 17), flags, nullptr};
}

inline testing::AssertionResult mentions(const std::string& text, const std::string& words) {
  if (text.find(words) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << '"' << text << "\" lacks \"" << words << '"';
}

}  // namespace forkverbs::provider
