// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/benchmarks/fabric_transport.hpp"

#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include <cstring>

namespace fabtests::bench {
namespace {

// It needs all of 32 bits, the most that the stock provider carries.
constexpr uint64_t cq_data = 0x8765'4321;

bool passes_descriptors(const Setup& setup) {
  return setup.registers && (setup.shape->descriptors || (setup.caps & FI_RMA) != 0);
}

}  // namespace

Info find_provider(Options options, const Setup& setup) {
  if (setup.type == FI_EP_MSG) options.provider = options.provider.substr(0, options.provider.find(';'));
  options.type = setup.type;
  options.caps = setup.caps | setup.shape->caps;
  options.threading = setup.threading;
  const Info hints = make_hints(options);
  hints->tx_attr->op_flags = FI_COMPLETION | setup.shape->send_flags;
  hints->rx_attr->op_flags = FI_COMPLETION;
  hints->rx_attr->size = setup.receive_depth;
  if (!passes_descriptors(setup)) hints->domain_attr->mr_mode &= ~FI_MR_LOCAL;
  Info info = get_info(options, *hints);
  const std::string found = info->fabric_attr->prov_name;
  if (found != options.provider) fail("libfabric offered " + found + " in place of " + options.provider);
  return info;
}

FabricTransport::FabricTransport(Meter& meter, const Options& options, const Setup& setup)
    : Transport(meter, setup.memory, setup.sharing),
      shape_(*setup.shape),
      tagged_((setup.caps & FI_TAGGED) != 0),
      match_(shape_.match),
      contexts_(2 * setup.receive_depth + 16 * window),
      domain_(find_provider(options, setup)),
      pair_(open_pair(domain_, shape_)) {
  if (!passes_descriptors(setup)) return;
  const uint64_t access = (setup.caps & FI_RMA) != 0 ? any_access : local_access;
  for (const Side side : {client, server}) {
    regions_[side].emplace(domain_, memory(side).data, memory(side).size, access);
  }
}

FabricTransport::Route FabricTransport::route(Side side) {
  next_context_ = (next_context_ + 1) % contexts_.size();
  return {endpoint(side).get(), regions_[side] ? regions_[side]->slice().desc : nullptr, endpoint(side).peer,
          &contexts_[next_context_]};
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
  if (shape_.cq_data) {
    return post("fi_tsenddata", [&] {
      return fi_tsenddata(by.ep, from.data, from.size, by.descriptor, cq_data, by.peer, match_.tag,
                          by.context);
    });
  }
  return post("fi_tsend", [&] {
    return fi_tsend(by.ep, from.data, from.size, by.descriptor, by.peer, match_.tag, by.context);
  });
}

size_t FabricTransport::poll(Side side) {
  fid_cq* cq = side == client ? endpoint(side).transmit_cq() : endpoint(side).receive_cq();
  const size_t most = shape_.read_count;
  fi_cq_tagged_entry entries[largest_read_count];
  const ssize_t count = meter().count([&] { return fi_cq_read(cq, entries, most); });
  if (count == -FI_EAGAIN) return 0;
  fi_cq_err_entry failure{};
  if (count == -FI_EAVAIL && fi_cq_readerr(cq, &failure, 0) == 1) fail("a completion", failure.err);
  size_t completions = check(count, "fi_cq_read");
  // A tagged entry begins as a data entry does.
  const bool is_tagged = (domain_.info().caps & FI_TAGGED) != 0;
  const size_t stride = is_tagged ? sizeof(fi_cq_tagged_entry) : sizeof(fi_cq_data_entry);
  for (ssize_t i = 0; i < count; ++i) {
    fi_cq_data_entry entry;
    std::memcpy(&entry, reinterpret_cast<const char*>(entries) + i * stride, sizeof entry);
    const bool has_data =
        (entry.flags & FI_REMOTE_WRITE) != 0 || (side == server && tagged_ && shape_.cq_data);
    require(!has_data || entry.data == cq_data, "a completion has the wrong CQ data");
    // A provider may release a multi-receive buffer in an entry of its own.
    if ((entry.flags & FI_MULTI_RECV) != 0 && entry.len == 0) --completions;
  }
  return completions;
}

bool FabricTransport::multi_receive(Slice into) {
  Route to = route(server);
  const iovec buffer{into.data, into.size};
  const fi_msg message{&buffer, &to.descriptor, 1, FI_ADDR_UNSPEC, to.context, 0};
  return post("fi_recvmsg", [&] { return fi_recvmsg(to.ep, &message, FI_MULTI_RECV | FI_COMPLETION); });
}

bool FabricTransport::prefers_inject(size_t size) const {
  return shape_.prefers_inject && size <= domain_.info().tx_attr->inject_size;
}

bool FabricTransport::inject(Slice from) {
  const Route by = route(client);
  if (!tagged_) return post("fi_inject", [&] { return fi_inject(by.ep, from.data, from.size, by.peer); });
  if (shape_.cq_data) {
    return post("fi_tinjectdata",
                [&] { return fi_tinjectdata(by.ep, from.data, from.size, cq_data, by.peer, match_.tag); });
  }
  return post("fi_tinject", [&] { return fi_tinject(by.ep, from.data, from.size, by.peer, match_.tag); });
}

bool FabricTransport::write(Slice from, Slice remote) {
  const Route by = route(client);
  const RemoteSlice at = locate(remote);
  return post("fi_write", [&] {
    return fi_write(by.ep, from.data, from.size, by.descriptor, by.peer, at.address, at.key, by.context);
  });
}

bool FabricTransport::write_with_data(Slice from, Slice remote) {
  const Route by = route(client);
  const RemoteSlice at = locate(remote);
  return post("fi_writedata", [&] {
    return fi_writedata(by.ep, from.data, from.size, by.descriptor, cq_data, by.peer, at.address, at.key,
                        by.context);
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
