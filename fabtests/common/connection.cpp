// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/common/connection.hpp"

#include <rdma/fi_cm.h>

#include <cstdlib>
#include <cstring>
#include <new>
#include <utility>

namespace fabtests {
namespace {

bool poll_connected(const Endpoint& endpoint) {
  const std::optional<Event> event = poll_event(endpoint.eq());
  if (!event) return false;
  if (event->error != 0) fail("connecting", event->error);
  require(event->type == FI_CONNECTED, "another event came in place of FI_CONNECTED");
  return true;
}

}  // namespace

Listener::Listener(const Domain& domain) : domain_(&domain), eq_(open_eq(domain.fabric())) {
  fid_pep* pep = nullptr;
  check(fi_passive_ep(domain.fabric(), &domain.info(), &pep, nullptr), "fi_passive_ep");
  pep_.reset(pep);
  check(fi_pep_bind(pep, &eq_->fid, 0), "fi_pep_bind");
  check(fi_listen(pep), "fi_listen");
}

Info Listener::poll_request() const {
  std::optional<Event> event = poll_event(eq());
  if (!event) return nullptr;
  if (event->error != 0) fail("listening", event->error);
  return std::move(event->request);
}

Endpoint Listener::accept(const EndpointOptions& options) const {
  Deadline deadline;
  Info request;
  while (!(request = poll_request())) deadline.pause("a connection request");
  Endpoint endpoint = start_accept(*domain_, *request, options);
  endpoint.expect_event(FI_CONNECTED, "FI_CONNECTED");
  return endpoint;
}

void Listener::close() {
  check(close_fid(pep_), "closing the passive endpoint");
  check(close_fid(eq_), "closing the listener's EQ");
}

Endpoint start_connect(const Domain& domain, const Address& to, const EndpointOptions& options) {
  // Some providers resolve the route when the endpoint is opened.
  const Info info = duplicate(domain.info());
  std::free(info->dest_addr);
  info->dest_addr = std::malloc(to.size);
  if (info->dest_addr == nullptr) throw std::bad_alloc();
  std::memcpy(info->dest_addr, to.bytes, to.size);
  info->dest_addrlen = to.size;

  Endpoint endpoint(domain, options, info.get());
  check(fi_connect(endpoint.get(), to.bytes, nullptr, 0), "fi_connect");
  return endpoint;
}

Endpoint start_accept(const Domain& domain, const fi_info& request, const EndpointOptions& options) {
  Endpoint endpoint(domain, options, &request);
  check(fi_accept(endpoint.get(), nullptr, 0), "fi_accept");
  return endpoint;
}

Endpoint connect_to(const Domain& domain, const Address& to, const EndpointOptions& options) {
  const bool connects = domain.type() == FI_EP_MSG;
  Endpoint endpoint = connects ? start_connect(domain, to, options) : Endpoint(domain, options);
  if (connects) {
    endpoint.expect_event(FI_CONNECTED, "FI_CONNECTED");
  } else {
    endpoint.set_peer(domain.insert(to));
  }
  return endpoint;
}

Pair::Pair(const Domain& of_client, const Domain& of_server, const EndpointOptions& options) {
  if (of_client.type() == FI_EP_MSG) {
    connect(of_client, of_server, options);
  } else {
    client_ = std::make_unique<Endpoint>(of_client, options);
    server_ = std::make_unique<Endpoint>(of_server, options);
    client_->set_peer(of_client.insert(server_->name()));
    server_->set_peer(of_server.insert(client_->name()));
  }
  client_->set_partner(server_.get());
  server_->set_partner(client_.get());
}

void Pair::connect(const Domain& of_client, const Domain& of_server, const EndpointOptions& options) {
  const Listener listener(of_server);
  client_ = std::make_unique<Endpoint>(start_connect(of_client, listener.name(), options));
  bool client_connected = false;
  bool server_connected = false;
  for (Deadline deadline; !client_connected || !server_connected; deadline.pause("a pair to connect")) {
    client_connected = client_connected || poll_connected(*client_);
    if (const Info request = listener.poll_request()) {
      server_ = std::make_unique<Endpoint>(start_accept(of_server, *request, options));
    }
    server_connected = server_connected || (server_ && poll_connected(*server_));
  }
}

void exchange(Endpoint& from, Endpoint& to, size_t size, uint64_t seed) {
  const size_t lead = from.domain().send_prefix();
  const size_t prefix = to.domain().prefix();
  // One spare byte, since an empty mapping cannot be made.
  const Buffer source(from.domain(), lead + size + 1);
  const Buffer target(to.domain(), prefix + size + 1);
  fill_pattern(source.slice(lead, size), seed);

  Operation arrival;
  to.post_receive(arrival, target.slice());
  from.send(source.slice(0, lead + size));
  to.complete(arrival, "a receive");
  require(arrival.length == prefix + size, "a message arrived with the wrong length");
  check_pattern(target.slice(prefix, size), seed, "a message");
}

}  // namespace fabtests
