// SPDX-License-Identifier: BSD-2-Clause
// The connection manager: every address is on the one device, and no event ever comes.
#include <endian.h>
#include <netinet/in.h>
#include <rdma/rdma_user_cm.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "test/mlx5/kernel.hpp"

namespace simulated_kernel {
namespace {

constexpr uint16_t first_free_port = 20000;
constexpr size_t most_ids = 4096;

sockaddr_in6 bound_addresses[most_ids];

template <class Command>
Command read_command(const void* request) {
  Command command;
  std::memcpy(&command, static_cast<const char*>(request) + sizeof(rdma_ucm_cmd_hdr), sizeof command);
  return command;
}

template <class Response>
Response& zeroed_response(uint64_t address) {
  return *reinterpret_cast<Response*>(address) = Response{};
}

int bind_address(const rdma_ucm_bind_ip& command) {
  if (command.id >= most_ids) return ENOENT;
  sockaddr_in6& address = bound_addresses[command.id] = command.addr;
  // The port lies at the same offset in both families.
  if (address.sin6_port == 0) address.sin6_port = htons(first_free_port + command.id);
  return 0;
}

int query_route(const rdma_ucm_query& command) {
  if (command.id >= most_ids) return ENOENT;
  auto& route = zeroed_response<rdma_ucm_query_route_resp>(command.response);
  route.node_guid = htobe64(node_guid);
  route.ibdev_index = ~0U;
  route.port_num = 1;
  route.src_addr = bound_addresses[command.id];
  return 0;
}

}  // namespace

int cm_write(uint32_t channel, const void* request) {
  if (objects()[channel].creator != getpid()) return EACCES;
  switch (static_cast<const rdma_ucm_cmd_hdr*>(request)->cmd) {
    case RDMA_USER_CM_CMD_CREATE_ID: {
      const auto command = read_command<rdma_ucm_create_id>(request);
      return create(Kind::cm_id, channel, zeroed_response<rdma_ucm_create_id_resp>(command.response).id);
    }
    case RDMA_USER_CM_CMD_DESTROY_ID: {
      const auto command = read_command<rdma_ucm_destroy_id>(request);
      zeroed_response<rdma_ucm_destroy_id_resp>(command.response);
      return destroy(Kind::cm_id, channel, command.id);
    }
    case RDMA_USER_CM_CMD_BIND_IP: return bind_address(read_command<rdma_ucm_bind_ip>(request));
    case RDMA_USER_CM_CMD_QUERY_ROUTE: return query_route(read_command<rdma_ucm_query>(request));
    case RDMA_USER_CM_CMD_LISTEN:
    case RDMA_USER_CM_CMD_SET_OPTION: return 0;
    case RDMA_USER_CM_CMD_GET_EVENT: return EAGAIN;
    default: return EOPNOTSUPP;
  }
}

}  // namespace simulated_kernel
