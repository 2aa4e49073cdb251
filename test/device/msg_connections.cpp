// SPDX-License-Identifier: BSD-2-Clause
// Listening, connecting, accepting, rejecting and shutting down, also against the stock provider.
#include <netinet/in.h>
#include <rdma/fi_rma.h>

#include <cstring>

#include "test/device/msg_support.hpp"

namespace msg_test {
namespace {

constexpr size_t cm_data_size = 55;

// The stock provider wants the destination when the endpoint is opened.
Endpoint connect_with(const Domain& domain, const Address& to, std::string_view data) {
  const Info info = duplicate(domain.info());
  info->dest_addr = std::memcpy(std::malloc(to.size), to.bytes, to.size);
  info->dest_addrlen = to.size;
  Endpoint endpoint(domain, {}, info.get());
  check(fi_connect(endpoint.get(), to.bytes, data.data(), data.size()), "fi_connect");
  return endpoint;
}

Address peer_of(const Endpoint& endpoint) {
  Address address{.size = sizeof address.bytes};
  check(fi_getpeer(endpoint.get(), address.bytes, &address.size), "fi_getpeer");
  return address;
}

// The client's provider and the server's.
class MsgPeers : public testing::TestWithParam<Providers> {
 protected:
  Domain client_side{find_info(options_for(FI_EP_MSG, FI_MSG | FI_RMA, std::get<0>(GetParam())))};
  Domain server_side{find_info(options_for(FI_EP_MSG, FI_MSG | FI_RMA, std::get<1>(GetParam())))};
};

INSTANTIATE_TEST_SUITE_P(Providers, MsgPeers, provider_pairs(), name_of_pair);

TEST_P(MsgPeers, ConnectionDataArrivesAtItsExactLength) {
  const Listener listener(server_side);
  for (const size_t length : {size_t{0}, size_t{1}, cm_data_size}) {
    const std::string greeting(length, 'g');
    const std::string answer(cm_data_size - length, 'a');
    Endpoint client = connect_with(client_side, listener.name(), greeting);
    const Notice request = next_notice(listener.eq(), client.eq());
    ASSERT_EQ(request.type, FI_CONNREQ);
    EXPECT_EQ(request.subject, &listener.get()->fid);
    EXPECT_EQ(request.data, greeting);

    Endpoint server(server_side, {}, request.request.get());
    check(fi_accept(server.get(), answer.data(), answer.size()), "fi_accept");
    const Notice connected = next_notice(client.eq());
    EXPECT_EQ(connected.type, FI_CONNECTED);
    EXPECT_EQ(connected.subject, &client.get()->fid);
    EXPECT_EQ(connected.data, answer);
    server.expect_event(FI_CONNECTED, "FI_CONNECTED");
    EXPECT_EQ(peer_of(client), listener.name());
    EXPECT_EQ(peer_of(server), client.name());
  }
}

TEST_P(MsgPeers, ARejectionCarriesItsData) {
  const Listener listener(server_side);
  const Endpoint client = connect_with(client_side, listener.name(), "");
  const Notice request = next_notice(listener.eq(), client.eq());
  check(fi_reject(listener.get(), request.request->handle, "no", 2), "fi_reject");
  const Notice refusal = next_notice(client.eq());
  EXPECT_EQ(refusal.error, FI_ECONNREFUSED);
  EXPECT_EQ(refusal.subject, &client.get()->fid);
  EXPECT_EQ(refusal.data, "no");
}

TEST_P(MsgPeers, MessagesRemoteDataAndRmaCrossAndAShutdownIsHeard) {
  const Buffer local(client_side, 8192);
  const Buffer remote(server_side, 8192, any_access);
  Pair pair(client_side, server_side);
  exchange(pair.client(), pair.server(), 64, 1);
  exchange(pair.server(), pair.client(), 20000, 2);

  Operation arrival;
  pair.server().post_receive(arrival, remote.slice());
  check(fi_injectdata(pair.client().get(), "x", 1, 0x01020304, 0), "fi_injectdata");
  pair.server().complete(arrival, "a receive");
  EXPECT_EQ(arrival.data, 0x01020304U);

  fill_pattern(local.slice(), 3);
  pair.client().write(local.slice(), remote.remote());
  fill_pattern(local.slice(), 4);
  pair.client().read(local.slice(), remote.remote());
  check_pattern(local.slice(), 3, "what was written and read back");

  check(fi_shutdown(pair.client().get(), 0), "fi_shutdown");
  EXPECT_EQ(next_notice(pair.server().eq()).type, FI_SHUTDOWN);
  EXPECT_EQ(next_notice(pair.client().eq()).type, FI_SHUTDOWN);
}

using MsgConnections = Msg;

TEST_F(MsgConnections, APortWithNoListenerRefusesAndCancelsTheReceives) {
  const Address gone = Listener(domain).name();
  const Buffer buffer(domain, 64);
  Operation receive;
  Endpoint client(domain);
  client.post_receive(receive, buffer.slice());
  check(fi_connect(client.get(), gone.bytes, nullptr, 0), "fi_connect");
  EXPECT_EQ(next_notice(client.eq()).error, FI_ECONNREFUSED);
  EXPECT_EQ(client.await(receive), FI_ECANCELED);
}

TEST_F(MsgConnections, ShutdownCancelsReceivesAtBothEndsAndRefusesSends) {
  const Buffer buffer(domain, 64);
  Operation here;
  Operation there;
  Pair pair(domain);
  pair.client().post_receive(here, buffer.slice());
  pair.server().post_receive(there, buffer.slice());
  check(fi_shutdown(pair.client().get(), 0), "fi_shutdown");
  pair.client().progress();
  EXPECT_EQ(here.error, FI_ECANCELED);
  EXPECT_EQ(pair.server().await(there), FI_ECANCELED);
  for (Endpoint* end : {&pair.client(), &pair.server()}) {
    EXPECT_EQ(fi_inject(end->get(), "x", 1, 0), -FI_ENOTCONN);
    end->post_receive(here, buffer.slice());
    EXPECT_EQ(end->await(here), FI_ECANCELED);
    EXPECT_EQ(fi_shutdown(end->get(), 0), 0);
    EXPECT_EQ(next_notice(end->eq()).type, FI_SHUTDOWN);
    EXPECT_TRUE(is_quiet(end->eq()));
  }
}

TEST_F(MsgConnections, ClosingCancelsWorkInOrderPurgesEventsAndTellsThePeer) {
  const Buffer buffer(domain, 64);
  BarePair pair(domain);
  char contexts[4];
  for (char& context : contexts) {
    check(fi_recv(pair.client.ep.get(), buffer.data(), 64, buffer.slice().desc, 0, &context), "fi_recv");
  }
  // The peer has no receive, so this stays in flight.
  check(fi_send(pair.client.ep.get(), buffer.data(), 64, buffer.slice().desc, 0, contexts), "fi_send");
  check(close_fid(pair.client.ep), "fi_close");
  for (char& context : contexts) {
    const fi_cq_err_entry entry = next_completion(pair.client.rx.get());
    EXPECT_EQ(entry.op_context, &context);
    EXPECT_EQ(entry.err, FI_ECANCELED);
  }
  EXPECT_EQ(next_completion(pair.client.tx.get()).err, FI_ECANCELED);

  fi_eq_cm_entry entry{};
  uint32_t type = 0;
  check(fi_eq_sread(pair.server.eq.get(), &type, &entry, sizeof entry, 5000, FI_PEEK), "fi_eq_sread");
  EXPECT_EQ(type, FI_SHUTDOWN);
  check(close_fid(pair.server.ep), "fi_close");
  EXPECT_TRUE(is_quiet(pair.server.eq.get()));
}

// As ofi_rxm does.
TEST_F(MsgConnections, PostingOnAClosedEndpointWhileItsLastCompletionsAreReadFailsCleanly) {
  const Buffer buffer(domain, 64);
  BarePair pair(domain);
  fid_ep* server = pair.server.ep.get();
  const auto receive = [&] { return fi_recv(server, buffer.data(), 8, buffer.slice().desc, 0, nullptr); };
  check(receive(), "fi_recv");
  check(fi_send(pair.client.ep.get(), buffer.data(), 8, buffer.slice().desc, 0, nullptr), "fi_send");
  ASSERT_EQ(next_completion(pair.client.tx.get()).err, 0);
  check(close_fid(pair.server.ep), "fi_close");
  EXPECT_EQ(next_completion(pair.server.rx.get()).err, 0);
  EXPECT_EQ(receive(), -FI_ENOSYS);
  EXPECT_EQ(fi_inject(server, "x", 1, 0), -FI_ENOSYS);
}

TEST_F(MsgConnections, ARequestThatIsDroppedIsRefusedAndItsHandleIsStale) {
  auto listener = std::make_unique<Listener>(domain);
  const Endpoint first = start_connect(domain, listener->name());
  const Info request = next_notice(listener->eq(), first.eq()).request;
  open_endpoint(domain, request.get()).reset();
  EXPECT_EQ(fi_reject(listener->get(), request->handle, nullptr, 0), -FI_EINVAL);
  fid_ep* again = nullptr;
  EXPECT_EQ(fi_endpoint(domain.get(), request.get(), &again, nullptr), -FI_EINVAL);
  EXPECT_EQ(next_notice(first.eq()).error, FI_ECONNREFUSED);

  const Endpoint second = start_connect(domain, listener->name());
  next_notice(listener->eq(), second.eq());
  listener.reset();
  EXPECT_EQ(next_notice(second.eq()).error, FI_ECONNREFUSED);
}

// The kernel counts only the requests that it still holds, and another object of the EQ may take them from
// it.
TEST_F(MsgConnections, RequestsThatAreNotReadStayWithinTheBacklog) {
  const Fid<fid_eq> eq = open_eq(domain.fabric());
  fid_pep* opened = nullptr;
  check(fi_passive_ep(domain.fabric(), &domain.info(), &opened, nullptr), "fi_passive_ep");
  const Fid<fid_pep> listener(opened);
  int backlog = 2;
  check(fi_control(&listener->fid, FI_BACKLOG, &backlog), "FI_BACKLOG");
  check(fi_pep_bind(listener.get(), &eq->fid, 0), "fi_pep_bind");
  check(fi_listen(listener.get()), "fi_listen");

  std::vector<Endpoint> callers;
  fid* waitable = &eq->fid;
  for (int i = 0; i <= backlog; ++i) {
    const Endpoint& caller = callers.emplace_back(start_connect(domain, name_of(&listener->fid)));
    for (const Deadline end(0.5); !end.expired(); usleep(10'000)) {
      fi_trywait(domain.fabric(), &waitable, 1);
      // Peeking lets the connection advance, and leaves its outcome to be read.
      uint32_t type = 0;
      fi_eq_cm_entry entry{};
      fi_eq_read(caller.eq(), &type, &entry, sizeof entry, FI_PEEK);
    }
  }
  EXPECT_EQ(next_notice(callers.back().eq()).error, FI_ECONNREFUSED);
  for (int i = 0; i < backlog; ++i) EXPECT_EQ(next_notice(eq.get()).type, FI_CONNREQ);
}

TEST_F(MsgConnections, DataThatDoesNotFitTheReadersBufferIsCutShort) {
  const Listener listener(domain);
  const Endpoint client = connect_with(domain, listener.name(), "greeting");
  alignas(fi_eq_cm_entry) char storage[sizeof(fi_eq_cm_entry) + 3];
  uint32_t type = 0;
  ssize_t result = 0;
  for (Deadline deadline;
       (result = fi_eq_read(listener.eq(), &type, storage, sizeof storage, 0)) == -FI_EAGAIN;) {
    ASSERT_TRUE(is_quiet(client.eq()));
    deadline.pause("a request");
  }
  ASSERT_EQ(result, ssize_t{sizeof storage});
  const Info request{reinterpret_cast<fi_eq_cm_entry*>(storage)->info};
  EXPECT_EQ(std::string_view(storage + sizeof(fi_eq_cm_entry), 3), "gre");

  check(fi_reject(listener.get(), request->handle, "reason", 6), "fi_reject");
  ASSERT_EQ(fi_eq_sread(client.eq(), &type, storage, sizeof storage, 5000, 0), -FI_EAVAIL);
  fi_eq_err_entry error{.err_data = storage, .err_data_size = 4};
  check(fi_eq_readerr(client.eq(), &error, 0), "fi_eq_readerr");
  EXPECT_EQ(std::string_view(storage, error.err_data_size), "reas");
}

TEST_F(MsgConnections, AnEndpointTakesOverAPassiveEndpointsAddress) {
  fid_pep* opened = nullptr;
  check(fi_passive_ep(domain.fabric(), &domain.info(), &opened, nullptr), "fi_passive_ep");
  Fid<fid_pep> passive{opened};
  const Address reserved = name_of(&opened->fid);
  const Info info = duplicate(domain.info());
  info->handle = &opened->fid;
  const Endpoint client(domain, {}, info.get());
  passive.reset();

  const Listener listener(domain);
  check(fi_connect(client.get(), listener.name().bytes, nullptr, 0), "fi_connect");
  const Info request = next_notice(listener.eq(), client.eq()).request;
  ASSERT_EQ(request->dest_addrlen, reserved.size);
  EXPECT_EQ(std::memcmp(request->dest_addr, reserved.bytes, reserved.size), 0);
  EXPECT_STREQ(request->domain_attr->name, domain.info().domain_attr->name);
}

TEST_F(MsgConnections, BadArgumentsGetTheirErrorsAndLeaveTheEndpointUsable) {
  const Listener listener(domain);
  Address name = listener.name();
  size_t size = 0;
  size_t length = sizeof size;
  EXPECT_EQ(fi_getopt(&listener.get()->fid, FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE, &size, &length), 0);
  EXPECT_EQ(size, cm_data_size);
  EXPECT_EQ(fi_getopt(&listener.get()->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &size, &length),
            -FI_ENOPROTOOPT);
  EXPECT_EQ(fi_setname(&listener.get()->fid, name.bytes, name.size), -FI_EOPBADSTATE);

  const auto eq = open_eq(domain.fabric());
  const auto cq = open_cq(domain.get(), FI_CQ_FORMAT_MSG);
  const auto endpoint = open_endpoint(domain);
  fid_ep* ep = endpoint.get();
  EXPECT_EQ(fi_setname(&ep->fid, name.bytes, name.size), -FI_EADDRINUSE);
  EXPECT_EQ(fi_setname(&ep->fid, name.bytes, 3), -FI_EINVAL);
  EXPECT_EQ(fi_recv(ep, nullptr, 0, nullptr, 0, nullptr), -FI_EOPBADSTATE);
  EXPECT_EQ(fi_inject(ep, "x", 1, 0), -FI_EOPBADSTATE);
  EXPECT_EQ(fi_enable(ep), -FI_ENOEQ);
  EXPECT_EQ(fi_connect(ep, name.bytes, nullptr, 0), -FI_ENOEQ);
  check(fi_ep_bind(ep, &eq->fid, 0), "binding the EQ");
  EXPECT_EQ(fi_ep_bind(ep, &eq->fid, 0), -FI_EINVAL);
  EXPECT_EQ(fi_enable(ep), -FI_ENOCQ);
  check(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV), "binding the CQ");
  check(fi_enable(ep), "fi_enable");
  EXPECT_EQ(fi_close(&cq->fid), -FI_EBUSY);
  EXPECT_EQ(fi_inject(ep, "x", 1, 0), -FI_ENOTCONN);
  EXPECT_EQ(fi_shutdown(ep, 0), -FI_ENOTCONN);
  EXPECT_EQ(fi_accept(ep, nullptr, 0), -FI_EOPBADSTATE);
  length = sizeof name.bytes;
  EXPECT_EQ(fi_getpeer(ep, name.bytes, &length), -FI_ENOTCONN);
  EXPECT_EQ(fi_connect(ep, nullptr, nullptr, 0), -FI_EINVAL);
  EXPECT_EQ(fi_connect(ep, name.bytes, name.bytes, cm_data_size + 1), -FI_EINVAL);
  check(fi_connect(ep, name.bytes, nullptr, 0), "fi_connect");
  EXPECT_EQ(fi_connect(ep, name.bytes, nullptr, 0), -FI_EOPBADSTATE);
  EXPECT_EQ(next_notice(listener.eq(), eq.get()).type, FI_CONNREQ);

  const Info huge = duplicate(domain.info());
  huge->tx_attr->size = size_t{1} << 40;
  EXPECT_EQ(fi_endpoint(domain.get(), huge.get(), &ep, nullptr), -FI_EINVAL);
}

TEST(MsgAddresses, Ipv6Connects) {
  Options options = options_for(FI_EP_MSG);
  const char* address = std::getenv("FORKVERBS_TEST_ADDRESS6");
  if (address == nullptr) GTEST_SKIP() << "FORKVERBS_TEST_ADDRESS6 is not set";
  options.source = address;
  const Domain domain(find_info(options));
  Pair pair(domain);
  EXPECT_EQ(pair.client().name().size, sizeof(sockaddr_in6));
  exchange(pair.client(), pair.server(), 64, 1);
}

TEST(MsgAddresses, AnInfinibandAddressConnectsOverInfinibandAndIsRefusedElsewhere) {
  Options options = options_for(FI_EP_MSG);
  options.source.clear();
  const Info hints = make_hints(options);
  hints->addr_format = FI_SOCKADDR_IB;
  const Domain domain(get_info(options, *hints));
  if (std::string_view{domain.info().nic->link_attr->network_type} == "InfiniBand") {
    Pair pair(domain);
    exchange(pair.client(), pair.server(), 64, 1);
    return;
  }
  size_t length = 0;
  EXPECT_EQ(fi_getname(&open_endpoint(domain)->fid, nullptr, &length), -FI_ENODEV);
}

}  // namespace
}  // namespace msg_test
