// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/benchmarks/fabric_transport.hpp"

#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

namespace fabtests::bench {

Info find_provider(Options options, const Setup& setup) {
  if (setup.type == FI_EP_MSG) options.provider = options.provider.substr(0, options.provider.find(';'));
  options.type = setup.type;
  options.caps = setup.caps;
  options.threading = setup.threading;
  const Info hints = make_hints(options);
  // So that a completion means the same for every provider.
  hints->tx_attr->op_flags = FI_COMPLETION | FI_TRANSMIT_COMPLETE;
  hints->rx_attr->size = setup.receive_depth;
  if (!setup.registers) hints->domain_attr->mr_mode &= ~FI_MR_LOCAL;
  Info info = get_info(options, *hints);
  const std::string found = info->fabric_attr->prov_name;
  if (found != options.provider) fail("libfabric offered " + found + " in place of " + options.provider);
  return info;
}

FabricTransport::FabricTransport(Meter& meter, const Options& options, const Setup& setup)
    : Transport(meter, setup.memory, setup.sharing),
      tagged_((setup.caps & FI_TAGGED) != 0),
      contexts_(2 * setup.receive_depth + 8 * window),
      domain_(find_provider(options, setup)),
      pair_(domain_) {
  if (!setup.registers) return;
  const uint64_t access = (setup.caps & FI_RMA) != 0 ? any_access : local_access;
  for (const Side side : {client, server}) {
    regions_[side].emplace(domain_, memory(side).data, memory(side).size, access);
  }
}

FabricTransport::Route FabricTransport::route(Side side) {
  next_context_ = (next_context_ + 1) % contexts_.size();
  return {endpoint(side).get(), regions_[side] ? regions_[side]->slice().desc : nullptr,
          endpoint(side).peer(), &contexts_[next_context_]};
}

RemoteSlice FabricTransport::locate(Slice remote) const {
  return regions_[server]->remote(static_cast<char*>(remote.data) - regions_[server]->data());
}

template <class Call>
bool FabricTransport::post(const char* what, Call call) {
  const ssize_t result = meter().count(call);
  return result != -FI_EAGAIN && check(result, what) == 0;
}

bool FabricTransport::receive(Side side, Slice into) {
  const Route to = route(side);
  const fi_addr_t source = match_.directed ? to.peer : FI_ADDR_UNSPEC;
  if (!tagged_) {
    return post("fi_recv",
                [&] { return fi_recv(to.ep, into.data, into.size, to.descriptor, source, to.context); });
  }
  return post("fi_trecv", [&] {
    return fi_trecv(to.ep, into.data, into.size, to.descriptor, source, match_.tag, match_.ignore,
                    to.context);
  });
}

bool FabricTransport::send(Side side, Slice from) {
  const Route by = route(side);
  if (!tagged_) {
    return post("fi_send",
                [&] { return fi_send(by.ep, from.data, from.size, by.descriptor, by.peer, by.context); });
  }
  return post("fi_tsend", [&] {
    return fi_tsend(by.ep, from.data, from.size, by.descriptor, by.peer, match_.tag, by.context);
  });
}

size_t FabricTransport::poll(Side side) {
  fid_cq* cq = endpoint(side).cq();
  fi_cq_tagged_entry entries[window];
  const ssize_t count = meter().count([&] { return fi_cq_read(cq, entries, window); });
  if (count == -FI_EAGAIN) return 0;
  fi_cq_err_entry failure{};
  if (count == -FI_EAVAIL && fi_cq_readerr(cq, &failure, 0) == 1) fail("a completion", failure.err);
  return check(count, "fi_cq_read");
}

bool FabricTransport::inject(Slice from) {
  const Route by = route(client);
  if (!tagged_) return post("fi_inject", [&] { return fi_inject(by.ep, from.data, from.size, by.peer); });
  return post("fi_tinject", [&] { return fi_tinject(by.ep, from.data, from.size, by.peer, match_.tag); });
}

bool FabricTransport::write(Slice from, Slice remote) {
  const Route by = route(client);
  const RemoteSlice at = locate(remote);
  return post("fi_write", [&] {
    return fi_write(by.ep, from.data, from.size, by.descriptor, by.peer, at.address, at.key, by.context);
  });
}

bool FabricTransport::read(Slice into, Slice remote) {
  const Route by = route(client);
  const RemoteSlice at = locate(remote);
  return post("fi_read", [&] {
    return fi_read(by.ep, into.data, into.size, by.descriptor, by.peer, at.address, at.key, by.context);
  });
}

bool FabricTransport::fetch_add(const uint64_t* operand, uint64_t* before, Slice remote) {
  const Route by = route(client);
  const RemoteSlice at = locate(remote);
  return post("fi_fetch_atomic", [&] {
    return fi_fetch_atomic(by.ep, operand, 1, by.descriptor, before, by.descriptor, by.peer, at.address,
                           at.key, FI_UINT64, FI_SUM, by.context);
  });
}

}  // namespace fabtests::bench
