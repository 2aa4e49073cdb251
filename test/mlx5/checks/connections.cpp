// SPDX-License-Identifier: BSD-2-Clause
// The connection manager, through librdmacm.
#include <arpa/inet.h>
#include <infiniband/ib.h>
#include <rdma/rdma_cma.h>

#include <cstring>

#include "fabtests/common/process.hpp"
#include "test/mlx5/checks/rig.hpp"
#include "test/mlx5/protocol.hpp"

namespace connectx_checks {
namespace {

using fabtests::check_errno;

constexpr int invalid_service_id = 8;
constexpr int consumer_reject = 28;

struct Event {
  rdma_cm_event_type type;
  int status;
  rdma_cm_id* id;
  std::string data;
};

// An id with a channel of its own.
struct End {
  explicit End(rdma_port_space space) {
    rdma_cm_id* created = nullptr;
    check_errno(rdma_create_id(channel.get(), &created, nullptr, space), "rdma_create_id");
    id.reset(created);
  }

  Event next() const {
    fabtests::require(is_readable(channel->fd, 10'000), "no event came");
    rdma_cm_event* event = nullptr;
    check_errno(rdma_get_cm_event(channel.get(), &event), "rdma_get_cm_event");
    Event copy{event->event, event->status, event->id};
    if (const auto* data = static_cast<const char*>(event->param.conn.private_data))
      copy.data.assign(data, event->param.conn.private_data_len);
    rdma_ack_cm_event(event);
    return copy;
  }

  Event resolve(sockaddr* to) const {
    check_errno(rdma_resolve_addr(id.get(), nullptr, to, 50), "rdma_resolve_addr");
    if (Event event = next(); event.type != RDMA_CM_EVENT_ADDR_RESOLVED) return event;
    check_errno(rdma_resolve_route(id.get(), 50), "rdma_resolve_route");
    return next();
  }

  std::unique_ptr<rdma_event_channel, void (*)(rdma_event_channel*)> channel{rdma_create_event_channel(),
                                                                             rdma_destroy_event_channel};
  Owned<rdma_cm_id> id{nullptr, rdma_destroy_id};
};

// Returns the error number.
int call_with(int (*call)(rdma_cm_id*, rdma_conn_param*), rdma_cm_id* id, const std::string& data) {
  rdma_conn_param parameters{data.data(), static_cast<uint8_t>(data.size())};
  parameters.qp_num = 1;
  return call(id, &parameters) == 0 ? 0 : errno;
}

class Listening : public testing::Test {
 protected:
  explicit Listening(rdma_port_space space) : server(space), client(space) {}

  void listen(void* address) {
    check_errno(rdma_bind_addr(server.id.get(), static_cast<sockaddr*>(address)), "rdma_bind_addr");
    check_errno(rdma_listen(server.id.get(), 1), "rdma_listen");
  }
  sockaddr* address() const { return rdma_get_local_addr(server.id.get()); }

  Event request(const std::string& data = "") {
    fabtests::require(client.resolve(address()).type == RDMA_CM_EVENT_ROUTE_RESOLVED, "there is no route");
    fabtests::check(-call_with(rdma_connect, client.id.get(), data), "rdma_connect");
    Event event = server.next();
    accepted.reset(event.id);
    return event;
  }

  void establish() {
    request();
    ASSERT_EQ(call_with(rdma_accept, accepted.get(), ""), 0);
    ASSERT_EQ(client.next().type, RDMA_CM_EVENT_CONNECT_RESPONSE);
    ASSERT_EQ(rdma_establish(client.id.get()), 0);
    ASSERT_EQ(server.next().type, RDMA_CM_EVENT_ESTABLISHED);
  }

  End server;
  End client;
  Owned<rdma_cm_id> accepted{nullptr, rdma_destroy_id};
};

struct ByIp : Listening {
  ByIp() : Listening(RDMA_PS_TCP) {
    sockaddr_in own{AF_INET, 0, {inet_addr(connectx::ipv4_address)}};
    listen(&own);
  }
};

TEST_F(ByIp, PrivateDataHasLimitsAndIsPadded) {
  client.resolve(address());
  EXPECT_EQ(call_with(rdma_connect, client.id.get(), std::string(57, 'x')), EINVAL);
  EXPECT_EQ(call_with(rdma_connect, client.id.get(), "Fork"), 0);
  const Event event = server.next();
  accepted.reset(event.id);
  EXPECT_EQ(event.data, "Fork" + std::string(52, '\0'));
  EXPECT_EQ(rdma_get_dst_port(accepted.get()), rdma_get_src_port(client.id.get()));
  EXPECT_EQ(rdma_reject(accepted.get(), std::string(149, 'x').data(), 149), -1);
  EXPECT_EQ(call_with(rdma_accept, accepted.get(), std::string(197, 'x')), EINVAL);
  EXPECT_EQ(client.next().status, consumer_reject);
}

TEST_F(ByIp, APortHasOneOwner) {
  EXPECT_EQ(rdma_bind_addr(client.id.get(), address()), -1);
  EXPECT_EQ(errno, EADDRINUSE);
}

TEST_F(ByIp, NobodyListens) {
  client.resolve(address());
  server.id.reset();
  EXPECT_EQ(call_with(rdma_connect, client.id.get(), ""), 0);
  EXPECT_EQ(client.next().status, invalid_service_id);
}

TEST_F(ByIp, ADisconnectionWaitsForTheOtherProgram) {
  establish();
  EXPECT_EQ(rdma_disconnect(client.id.get()), 0);
  EXPECT_EQ(server.next().type, RDMA_CM_EVENT_DISCONNECTED);
  EXPECT_FALSE(is_readable(client.channel->fd, 20));
  EXPECT_EQ(rdma_disconnect(accepted.get()), 0);
  EXPECT_EQ(client.next().type, RDMA_CM_EVENT_DISCONNECTED);
  EXPECT_EQ(client.next().type, RDMA_CM_EVENT_TIMEWAIT_EXIT);
}

TEST_F(ByIp, AChildKeepsAConnectionOpenButCannotUseIt) {
  establish();
  fabtests::Child child([&](const fabtests::Channel& channel) {
    channel.send(rdma_disconnect(client.id.get()) == 0 ? 0 : errno);
    channel.await();
  });
  EXPECT_EQ(child.channel().receive<int>(), EACCES);
  static_cast<void>(client.id.release());
  client.channel.reset();
  EXPECT_FALSE(is_readable(server.channel->fd, 20));
  child.kill();
  EXPECT_EQ(server.next().type, RDMA_CM_EVENT_DISCONNECTED);
}

TEST_F(ByIp, AnAddressChangeCanBeInjected) {
  inject("addr-change");
  EXPECT_EQ(server.next().type, RDMA_CM_EVENT_ADDR_CHANGE);
  EXPECT_EQ(request().type, RDMA_CM_EVENT_CONNECT_REQUEST);
}

TEST_F(ByIp, APathQueryCanTimeOutAndIsTraced) {
  uint8_t type_of_service = 106;
  ASSERT_EQ(rdma_set_option(client.id.get(), RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &type_of_service, 1), 0);
  inject("route-timeouts 1");
  const Event event = client.resolve(address());
  EXPECT_EQ(std::pair(event.type, event.status), std::pair(RDMA_CM_EVENT_ROUTE_ERROR, -ETIMEDOUT));
  ASSERT_EQ(rdma_resolve_route(client.id.get(), 50), 0);
  EXPECT_EQ(client.next().type, RDMA_CM_EVENT_ROUTE_RESOLVED);
  EXPECT_EQ(traced("tos=106"), 2U);
}

TEST_F(ByIp, AKnownPathCanBeGivenInPlaceOfAQuery) {
  const Side side;
  const ibv_ah_attr own = side.own_address();
  ibv_path_data known{.flags = IBV_PATH_FLAG_PRIMARY,
                      .path = {.dgid = own.grh.dgid, .sgid = own.grh.dgid, .dlid = htobe16(own.dlid)}};
  const auto give = [&] {
    return rdma_set_option(client.id.get(), RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &known, sizeof known);
  };
  const size_t queries = traced("path-query");
  ASSERT_EQ(rdma_resolve_addr(client.id.get(), nullptr, address(), 50), 0);
  client.next();
  EXPECT_EQ(give(), -1);
  known.flags |= IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_BIDIRECTIONAL;
  ASSERT_EQ(give(), 0);
  EXPECT_EQ(client.next().type, RDMA_CM_EVENT_ROUTE_RESOLVED);
  ASSERT_EQ(call_with(rdma_connect, client.id.get(), ""), 0);
  accepted.reset(server.next().id);
  EXPECT_EQ(traced("path-query"), queries);
}

TEST_F(ByIp, EceOptionsReachTheListener) {
  client.resolve(address());
  ibv_ece options{0x15b3, 0x30000002};
  ASSERT_EQ(rdma_set_local_ece(client.id.get(), &options), 0);
  ASSERT_EQ(call_with(rdma_connect, client.id.get(), ""), 0);
  accepted.reset(server.next().id);
  ibv_ece received{};
  ASSERT_EQ(rdma_get_remote_ece(accepted.get(), &received), 0);
  EXPECT_EQ(received.options, options.options);
  EXPECT_EQ(traced("ece-vendor=0x15b3 ece=0x30000002"), 1U);
}

struct ByGid : Listening {
  ByGid() : Listening(RDMA_PS_IB) {}

  void SetUp() override {
    if (Side{}.own_address().is_global != 0) GTEST_SKIP() << "RoCE has no AF_IB addresses";
    sockaddr_ib own{AF_IB, 0xffff};
    std::memcpy(&own.sib_addr, connectx::infiniband_gid, sizeof own.sib_addr);
    listen(&own);
  }
};

TEST_F(ByGid, TheFirstByteAndTheCallersServiceIdAreLost) {
  EXPECT_EQ(request("FV" + std::string(90, 'x')).data, std::string("\0V", 2) + std::string(90, 'x'));
  EXPECT_EQ(reinterpret_cast<sockaddr_ib*>(rdma_get_peer_addr(accepted.get()))->sib_sid, 0U);
}

TEST_F(ByGid, DataThatLooksLikeAnIpHeaderIsRejected) {
  client.resolve(address());
  EXPECT_EQ(call_with(rdma_connect, client.id.get(), "Fork"), 0);
  EXPECT_EQ(client.next().status, consumer_reject);
}

TEST_F(ByGid, AServiceIdIncludesItsPortSpace) {
  sockaddr_ib bare = *reinterpret_cast<sockaddr_ib*>(address());
  EXPECT_EQ(be64toh(bare.sib_sid) & RDMA_IB_IP_PS_MASK, RDMA_IB_PS_IB);
  bare.sib_sid &= htobe64(RDMA_IB_IP_PORT_MASK);
  client.resolve(reinterpret_cast<sockaddr*>(&bare));
  EXPECT_EQ(call_with(rdma_connect, client.id.get(), ""), 0);
  EXPECT_EQ(client.next().status, invalid_service_id);
}

}  // namespace
}  // namespace connectx_checks
