// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/benchmarks/shapes.hpp"

#include <rdma/fi_cm.h>

#include <cstring>

#include "fabtests/benchmarks/transport.hpp"

namespace fabtests::bench {
namespace {

bool poll_connected(const ShapedEndpoint& endpoint) {
  const std::optional<Event> event = poll_event(endpoint.eq());
  require(!event || event->type == FI_CONNECTED, "the pair did not connect");
  return event.has_value();
}

std::array<ShapedEndpoint, 2> connect_pair(const Domain& domain, const Shape& shape) {
  const Listener listener(domain);
  const Address to = listener.name();
  // The stock provider resolves the route when the endpoint is opened.
  const Info info = duplicate(domain.info());
  info->dest_addrlen = to.size;
  info->dest_addr = std::memcpy(std::realloc(info->dest_addr, to.size), to.bytes, to.size);
  ShapedEndpoint active(domain, *info, shape);
  check(fi_connect(active.get(), to.bytes, nullptr, 0), "fi_connect");

  std::optional<ShapedEndpoint> passive;
  Deadline deadline;
  for (int connected = 0; connected < 2 || !passive; deadline.pause("a pair to connect")) {
    if (poll_connected(active)) ++connected;
    if (passive && poll_connected(*passive)) ++connected;
    if (const Info request = listener.poll_request()) {
      check(fi_accept(passive.emplace(domain, *request, shape).get(), nullptr, 0), "fi_accept");
    }
  }
  return {std::move(active), std::move(*passive)};
}

}  // namespace

const Shape& find_shape(const std::string& name) {
  for (const Shape* shape : {&one_cq, &two_cqs, &counters, &open_mpi, &mpich}) {
    if (name == shape->name) return *shape;
  }
  fail("there is no shape called '" + name + "'");
}

ShapedEndpoint::ShapedEndpoint(const Domain& domain, fi_info& info, const Shape& shape) {
  const fi_cq_format format = (info.caps & FI_TAGGED) != 0 ? FI_CQ_FORMAT_TAGGED : FI_CQ_FORMAT_DATA;
  cq_ = open_cq(domain.get(), format, FI_WAIT_NONE, shape.cq_size);
  if (shape.two_cqs) second_cq_ = open_cq(domain.get(), format, FI_WAIT_NONE, shape.cq_size);
  if (domain.type() == FI_EP_MSG) eq_ = open_eq(domain.fabric());

  fid_ep* ep = nullptr;
  check(fi_endpoint(domain.get(), &info, &ep, nullptr), "fi_endpoint");
  ep_.reset(ep);
  const auto bind = [&](fid& object, uint64_t flags) { check(fi_ep_bind(ep, &object, flags), "fi_ep_bind"); };
  bind(eq_ ? eq_->fid : domain.av()->fid, 0);
  bind(cq_->fid, shape.cq_binding | (second_cq_ ? FI_TRANSMIT : FI_TRANSMIT | FI_RECV));
  if (second_cq_) bind(second_cq_->fid, shape.cq_binding | FI_RECV);
  if (shape.counted != 0) {
    fi_cntr_attr attributes{.events = FI_CNTR_EVENTS_COMP, .wait_obj = FI_WAIT_NONE};
    fid_cntr* counter = nullptr;
    check(fi_cntr_open(domain.get(), &attributes, &counter, nullptr), "fi_cntr_open");
    counter_.reset(counter);
    bind(counter->fid, shape.counted);
  }
  if ((info.caps & FI_MULTI_RECV) != 0) {
    check(fi_setopt(&ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &small_size, sizeof small_size),
          "FI_OPT_MIN_MULTI_RECV");
  }
  check(fi_enable(ep), "fi_enable");
}

std::array<ShapedEndpoint, 2> open_pair(const Domain& domain, const Shape& shape) {
  if (domain.type() == FI_EP_MSG) return connect_pair(domain, shape);
  std::array pair{ShapedEndpoint(domain, domain.info(), shape), ShapedEndpoint(domain, domain.info(), shape)};
  for (const Side side : {client, server}) {
    pair[side].peer = domain.insert(name_of(&pair[other(side)].get()->fid));
  }
  return pair;
}

}  // namespace fabtests::bench
