// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/benchmarks/spy.hpp"

#include <dlfcn.h>
#include <infiniband/verbs.h>

#include <atomic>
#include <map>

#undef ibv_reg_mr

namespace fabtests::bench {
namespace {

// Each open object, with a copy that has the driver's own entry points. Never destroyed: libraries close
// devices at exit.
auto& devices = *new std::map<ibv_context*, verbs_context>;
auto& extended_cqs = *new std::map<ibv_cq_ex*, ibv_cq_ex>;
auto& extended_qps = *new std::map<ibv_qp_ex*, ibv_qp_ex>;
VerbsCalls verbs_calls;
std::atomic<uint64_t> registration_count;

template <class Function>
Function* verbs_function(const char* name, const char* version) {
  return reinterpret_cast<Function*>(dlvsym(RTLD_NEXT, name, version));
}

int post_send(ibv_qp* qp, ibv_send_wr* request, ibv_send_wr** refused) {
  ++verbs_calls.send_posts;
  return devices.at(qp->context).context.ops.post_send(qp, request, refused);
}

int post_receive(ibv_qp* qp, ibv_recv_wr* request, ibv_recv_wr** refused) {
  ++verbs_calls.receive_posts;
  return devices.at(qp->context).context.ops.post_recv(qp, request, refused);
}

int post_shared_receive(ibv_srq* srq, ibv_recv_wr* request, ibv_recv_wr** refused) {
  ++verbs_calls.receive_posts;
  return devices.at(srq->context).context.ops.post_srq_recv(srq, request, refused);
}

int poll_cq(ibv_cq* cq, int most, ibv_wc* completions) {
  const int count = devices.at(cq->context).context.ops.poll_cq(cq, most, completions);
  ++verbs_calls.polls;
  if (count > 0) verbs_calls.completions += count;
  return count;
}

int note_completion(int error) {
  if (error == 0) ++verbs_calls.completions;
  return error;
}

int start_poll(ibv_cq_ex* cq, ibv_poll_cq_attr* attributes) {
  ++verbs_calls.polls;
  return note_completion(extended_cqs.at(cq).start_poll(cq, attributes));
}

int next_poll(ibv_cq_ex* cq) {
  return note_completion(extended_cqs.at(cq).next_poll(cq));
}

int complete_requests(ibv_qp_ex* qp) {
  ++verbs_calls.send_posts;
  return extended_qps.at(qp).wr_complete(qp);
}

ibv_cq_ex* create_extended_cq(ibv_context* context, ibv_cq_init_attr_ex* attributes) {
  ibv_cq_ex* cq = devices.at(context).create_cq_ex(context, attributes);
  if (cq != nullptr) extended_cqs[cq] = *cq;
  return cq;
}

ibv_qp* create_extended_qp(ibv_context* context, ibv_qp_init_attr_ex* attributes) {
  ibv_qp* qp = devices.at(context).create_qp_ex(context, attributes);
  auto* extended = reinterpret_cast<ibv_qp_ex*>(qp);
  if (qp != nullptr && (attributes->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0)
    extended_qps[extended] = *extended;
  return qp;
}

}  // namespace

VerbsSpy::VerbsSpy() {
  verbs_calls = {};
  for (const auto& [context, driver] : devices) {
    context->ops.post_send = post_send;
    context->ops.post_recv = post_receive;
    context->ops.post_srq_recv = post_shared_receive;
    context->ops.poll_cq = poll_cq;
  }
  for (const auto& [cq, driver] : extended_cqs) {
    cq->start_poll = start_poll;
    cq->next_poll = next_poll;
  }
  for (const auto& [qp, driver] : extended_qps) qp->wr_complete = complete_requests;
}

VerbsSpy::~VerbsSpy() {
  for (const auto& [context, driver] : devices) context->ops = driver.context.ops;
  for (const auto& [cq, driver] : extended_cqs) {
    cq->start_poll = driver.start_poll;
    cq->next_poll = driver.next_poll;
  }
  for (const auto& [qp, driver] : extended_qps) qp->wr_complete = driver.wr_complete;
}

const VerbsCalls& VerbsSpy::calls() {
  return verbs_calls;
}

uint64_t registrations() {
  return registration_count;
}

#pragma GCC visibility push(default)
extern "C" {

// No device carries traffic without a protection domain.
ibv_pd* ibv_alloc_pd(ibv_context* context) {
  verbs_context* driver = verbs_get_ctx(context);
  if (devices.try_emplace(context, *driver).second) {
    driver->create_cq_ex = create_extended_cq;
    driver->create_qp_ex = create_extended_qp;
  }
  return verbs_function<decltype(ibv_alloc_pd)>("ibv_alloc_pd", "IBVERBS_1.1")(context);
}

int ibv_destroy_cq(ibv_cq* cq) {
  extended_cqs.erase(reinterpret_cast<ibv_cq_ex*>(cq));
  return verbs_function<decltype(ibv_destroy_cq)>("ibv_destroy_cq", "IBVERBS_1.1")(cq);
}

int ibv_destroy_qp(ibv_qp* qp) {
  extended_qps.erase(reinterpret_cast<ibv_qp_ex*>(qp));
  return verbs_function<decltype(ibv_destroy_qp)>("ibv_destroy_qp", "IBVERBS_1.1")(qp);
}

int ibv_close_device(ibv_context* context) {
  devices.erase(context);
  return verbs_function<decltype(ibv_close_device)>("ibv_close_device", "IBVERBS_1.1")(context);
}

ibv_mr* ibv_reg_mr(ibv_pd* pd, void* start, size_t length, int access) {
  ++registration_count;
  return verbs_function<decltype(ibv_reg_mr)>("ibv_reg_mr", "IBVERBS_1.1")(pd, start, length, access);
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* start, size_t length, uint64_t iova, unsigned access) {
  ++registration_count;
  const auto next = verbs_function<decltype(ibv_reg_mr_iova2)>("ibv_reg_mr_iova2", "IBVERBS_1.8");
  return next(pd, start, length, iova, access);
}
}
#pragma GCC visibility pop

}  // namespace fabtests::bench
