// SPDX-License-Identifier: BSD-2-Clause
#include <fcntl.h>
#include <poll.h>
#include <rdma/rdma_cma.h>

#include <cstring>

#include "test/device/rdm_fixture.hpp"

namespace rdm_test {
namespace {

using fabtests::check_errno;

// A bare connection id stands in for an endpoint of version 1.
class Versions : public RdmTest {
 protected:
  Versions() {
    check_errno(fcntl(channel_->fd, F_SETFL, O_NONBLOCK), "fcntl");
    check_errno(rdma_create_id(channel_.get(), &id, nullptr, RDMA_PS_TCP), "rdma_create_id");
    std::memcpy(&address_of_a, a.name().bytes, sizeof address_of_a);
  }
  ~Versions() override { rdma_destroy_id(id); }

  struct Event {
    rdma_cm_id* id;
    std::string data;
  };

  Event expect_event(rdma_cm_event_type type) {
    rdma_cm_event* event = nullptr;
    until("a connection event", [&] { return rdma_get_cm_event(channel_.get(), &event) == 0; });
    EXPECT_EQ(event->event, type);
    const rdma_conn_param& parameters = event->param.conn;
    Event copy{event->id, {}};
    copy.data.append(static_cast<const char*>(parameters.private_data), parameters.private_data_len);
    rdma_ack_cm_event(event);
    return copy;
  }

  bool has_event() const {
    pollfd events{channel_->fd, POLLIN, 0};
    return ::poll(&events, 1, 0) == 1;
  }

  Node& a = add();
  sockaddr_in address_of_a{};
  rdma_cm_id* id = nullptr;

 private:
  std::unique_ptr<rdma_event_channel, void (*)(rdma_event_channel*)> channel_{rdma_create_event_channel(),
                                                                              rdma_destroy_event_channel};
};

TEST_F(Versions, ARequestOfAnotherVersionIsRefusedWithOurs) {
  auto* destination = reinterpret_cast<sockaddr*>(&address_of_a);
  check_errno(rdma_resolve_addr(id, nullptr, destination, 2000), "rdma_resolve_addr");
  expect_event(RDMA_CM_EVENT_ADDR_RESOLVED);
  if (id->verbs->device->transport_type == IBV_TRANSPORT_IWARP)
    GTEST_SKIP() << "version 1 never ran on iWARP";
  check_errno(rdma_resolve_route(id, 2000), "rdma_resolve_route");
  expect_event(RDMA_CM_EVENT_ROUTE_RESOLVED);
  const std::array<char, 32> hello{'F', 'V', 'R', 'B', 1, 1};
  rdma_conn_param request{.private_data = hello.data(), .private_data_len = hello.size(), .qp_num = 1};
  check_errno(rdma_connect(id, &request), "rdma_connect");
  EXPECT_EQ(expect_event(RDMA_CM_EVENT_REJECTED).data.substr(0, 7), "FVRB\2\2\1");
  exchange(add(), a);
}

TEST_F(Versions, ASendToAnotherVersionFailsAtOnce) {
  sockaddr_in any_port = address_of_a;
  any_port.sin_port = 0;
  check_errno(rdma_bind_addr(id, reinterpret_cast<sockaddr*>(&any_port)), "rdma_bind_addr");
  check_errno(rdma_listen(id, 1), "rdma_listen");
  fabtests::Address name{.size = sizeof any_port};
  std::memcpy(name.bytes, rdma_get_local_addr(id), name.size);

  Transfer& sent = a.send(a.address_of(name));
  const fabtests::Deadline patience;
  // siw can lose a refusal, and the request then comes again.
  do {
    const Event request = expect_event(RDMA_CM_EVENT_CONNECT_REQUEST);
    EXPECT_EQ(request.data.substr(0, 6), "FVRB\2\2");
    const std::array<char, 31> refusal{'F', 'V', 'R', 'B', 1, 1, 1};
    EXPECT_EQ(rdma_reject(request.id, refusal.data(), refusal.size()), 0);
    rdma_destroy_id(request.id);
    until("a failure or another request", [&] { return !sent.completions.empty() || has_event(); });
  } while (sent.completions.empty() && !patience.expired());
  EXPECT_EQ(next(sent).err, EPROTO);
}

}  // namespace
}  // namespace rdm_test
