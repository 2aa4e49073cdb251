// SPDX-License-Identifier: BSD-2-Clause
#include "verbs/copy_on_fork.hpp"

#include <netlink/attr.h>
#include <netlink/msg.h>
#include <netlink/netlink.h>
#include <rdma/rdma_netlink.h>

#include <memory>

namespace forkverbs::verbs {
namespace {

// RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK, which the headers of kernels before 5.13 lack.
constexpr int copy_on_fork_attribute = 93;

int read_reply(nl_msg* reply, void* copies) noexcept {
  const nlattr* attribute = nlmsg_find_attr(nlmsg_hdr(reply), 0, copy_on_fork_attribute);
  *static_cast<bool*>(copies) = attribute != nullptr && nla_len(attribute) >= 1 && nla_get_u8(attribute) != 0;
  return NL_STOP;
}

}  // namespace

bool probe_copy_on_fork() noexcept {
  const std::unique_ptr<nl_sock, decltype(&nl_socket_free)> socket{nl_socket_alloc(), nl_socket_free};
  if (!socket) return false;
  nl_socket_disable_auto_ack(socket.get());
  constexpr int request = RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_SYS_GET);
  bool copies = false;
  // The kernel answers within the send, so there is never anything to wait for.
  return nl_connect(socket.get(), NETLINK_RDMA) == 0 && nl_socket_set_nonblocking(socket.get()) == 0 &&
         nl_socket_modify_cb(socket.get(), NL_CB_VALID, NL_CB_CUSTOM, read_reply, &copies) == 0 &&
         nl_send_simple(socket.get(), request, 0, nullptr, 0) >= 0 &&
         nl_recvmsgs_default(socket.get()) >= 0 && copies;
}

}  // namespace forkverbs::verbs
