// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/common/endpoint.hpp"

#include <rdma/fi_rma.h>

#include <string>

namespace fabtests {
namespace {

constexpr size_t batch = 16;
constexpr size_t most_cm_data = 256;

// A CQ entry and an error entry name these fields alike.
template <class Entry>
void finish(const Entry& entry, int error) {
  auto* operation = static_cast<Operation*>(entry.op_context);
  if (operation == nullptr) return;
  require(!operation->done, "an operation completed twice");
  *operation = {{}, true, error, entry.len, entry.flags, entry.data, 0};
  if constexpr (requires { entry.tag; }) operation->tag = entry.tag;
}

}  // namespace

std::optional<Event> poll_event(fid_eq* eq) {
  alignas(fi_eq_cm_entry) char storage[sizeof(fi_eq_cm_entry) + most_cm_data] = {};
  Event event;
  const ssize_t result = fi_eq_read(eq, &event.type, storage, sizeof storage, 0);
  if (result == -FI_EAGAIN) return std::nullopt;
  if (result == -FI_EAVAIL) {
    fi_eq_err_entry entry{};
    check(fi_eq_readerr(eq, &entry, 0), "fi_eq_readerr");
    return Event{0, entry.err, entry.fid, nullptr};
  }
  check(result, "fi_eq_read");
  const auto* entry = reinterpret_cast<const fi_eq_cm_entry*>(storage);
  event.source = entry->fid;
  if (event.type == FI_CONNREQ) event.request.reset(entry->info);
  return event;
}

Endpoint::Endpoint(const Domain& domain, const EndpointOptions& options, const fi_info* info)
    : domain_(&domain) {
  const Info wanted = duplicate(info != nullptr ? *info : domain.info());
  if (options.depth != 0) wanted->tx_attr->size = wanted->rx_attr->size = options.depth;
  open_queues(options, *wanted);
  if (srx_ != nullptr) wanted->ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT;

  fid_ep* opened = nullptr;
  check(fi_endpoint(domain.get(), wanted.get(), &opened, nullptr), "fi_endpoint");
  ep_.reset(opened);

  if (eq_ != nullptr) check(fi_ep_bind(get(), &eq_->fid, 0), "binding the EQ");
  if (domain.av() != nullptr) check(fi_ep_bind(get(), &domain.av()->fid, 0), "binding the AV");
  if (srx_ != nullptr) check(fi_ep_bind(get(), &srx_->fid, 0), "binding the shared receive context");
  check(fi_ep_bind(get(), &cq_->fid, FI_TRANSMIT | FI_RECV), "binding the CQ");
  if (options.counter != nullptr) {
    check(fi_ep_bind(get(), &options.counter->fid, FI_SEND | FI_RECV), "binding the counter");
  }
  check(fi_enable(get()), "fi_enable");
}

void Endpoint::open_queues(const EndpointOptions& options, const fi_info& info) {
  if (const Endpoint* lender = options.lender) {
    tagged_ = lender->tagged_;
    eq_ = lender->eq_;
    cq_ = lender->cq_;
    srx_ = lender->srx_;
    return;
  }
  tagged_ = (info.caps & FI_TAGGED) != 0;
  const fi_cq_format format = tagged_ ? FI_CQ_FORMAT_TAGGED : FI_CQ_FORMAT_DATA;
  own_cq_ = open_cq(domain_->get(), format, options.wait, 2 * options.depth);
  cq_ = own_cq_.get();
  if (domain_->type() == FI_EP_MSG) own_eq_ = open_eq(domain_->fabric());
  eq_ = own_eq_.get();
  if (!options.shared_receive) return;
  check(fi_srx_context(domain_->get(), info.rx_attr, &srx_, nullptr), "fi_srx_context");
  own_srx_.reset(srx_);
}

void Endpoint::post_send(Operation& operation, Slice data, fi_addr_t to) {
  operation = {};
  retry("fi_send", [&] { return fi_send(get(), data.data, data.size, data.desc, to, &operation); });
}

void Endpoint::post_receive(Operation& operation, Slice data) {
  operation = {};
  retry("fi_recv",
        [&] { return fi_recv(receiver(), data.data, data.size, data.desc, FI_ADDR_UNSPEC, &operation); });
}

void Endpoint::post_read(Operation& operation, Slice into, RemoteSlice from) {
  operation = {};
  retry("fi_read", [&] {
    return fi_read(get(), into.data, into.size, into.desc, peer_, from.address, from.key, &operation);
  });
}

void Endpoint::post_write(Operation& operation, Slice from, RemoteSlice into) {
  operation = {};
  retry("fi_write", [&] {
    return fi_write(get(), from.data, from.size, from.desc, peer_, into.address, into.key, &operation);
  });
}

void Endpoint::send(Slice data) {
  Operation operation;
  post_send(operation, data);
  complete(operation, "a send");
}

size_t Endpoint::receive(Slice data) {
  Operation operation;
  post_receive(operation, data);
  complete(operation, "a receive");
  return operation.length;
}

void Endpoint::read(Slice into, RemoteSlice from) {
  Operation operation;
  post_read(operation, into, from);
  complete(operation, "an RMA read");
}

void Endpoint::write(Slice from, RemoteSlice into) {
  Operation operation;
  post_write(operation, from, into);
  complete(operation, "an RMA write");
}

size_t Endpoint::progress() {
  return tagged_ ? read_entries<fi_cq_tagged_entry>() : read_entries<fi_cq_data_entry>();
}

template <class Entry>
size_t Endpoint::read_entries() {
  Entry entries[batch];
  const ssize_t count = fi_cq_read(cq(), entries, batch);
  if (count == -FI_EAGAIN) return 0;
  if (count == -FI_EAVAIL) return read_error();
  check(count, "fi_cq_read");
  for (ssize_t i = 0; i < count; ++i) finish(entries[i], 0);
  return count;
}

size_t Endpoint::read_error() {
  fi_cq_err_entry entry{};
  check(fi_cq_readerr(cq(), &entry, 0), "fi_cq_readerr");
  finish(entry, entry.err);
  return 1;
}

void Endpoint::idle(Deadline& deadline, const char* what) {
  const size_t handled = progress() + (partner_ != nullptr ? partner_->progress() : 0);
  if (handled == 0) deadline.pause(what);
}

int Endpoint::await(Operation& operation, Deadline deadline, const char* what) {
  while (!operation.done) idle(deadline, what);
  return operation.error;
}

void Endpoint::complete(Operation& operation, const char* what) {
  if (await(operation, {}, what) != 0) fail(what, operation.error);
}

void Endpoint::expect_event(uint32_t type, const char* what) {
  Deadline deadline;
  std::optional<Event> event;
  while (!(event = poll_event(eq()))) idle(deadline, what);
  if (event->error != 0) fail(what, event->error);
  if (event->type != type)
    fail(std::string("event ") + std::to_string(event->type) + " came in place of " + what);
}

void Endpoint::close() {
  check(close_fid(ep_), "closing the endpoint");
  check(close_fid(own_srx_), "closing the shared receive context");
  check(close_fid(own_cq_), "closing the CQ");
  check(close_fid(own_eq_), "closing the EQ");
}

}  // namespace fabtests
