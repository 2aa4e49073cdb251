// SPDX-License-Identifier: BSD-2-Clause
// Preloaded, this gives any device the habits of drivers that are stricter than Soft-RoCE, as their source
// in rdma-core 44 shows them. It imitates only these, and is no test of those drivers. With PICKY_VENDOR set
// to a PCI vendor's number, the device also claims that vendor, and has the habits that need its name.
// PICKY_NO_SRQ takes its shared receive queues away, and PICKY_MAX_CQE limits the size of a completion queue.
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>

#include "test/quirks/picky.h"

enum { bnxt_re_inline_limit = 96, intel = 0x8086 };

static struct ibv_context_ops driver;
static uint32_t vendor;
// The CQ of the last queue pair to be flushed, and how many more of its polls stop short.
static struct ibv_cq* flushed_cq;
static int short_polls;

void object(const char* habit) {
  fprintf(stderr, "picky_driver: %s\n", habit);
  abort();
}

static void inspect_send(const struct ibv_send_wr* request) {
  const int is_inline = (request->send_flags & IBV_SEND_INLINE) != 0;
  if (is_inline && request->num_sge > 1) object("bnxt_re garbles inline data that comes in several parts");
  for (int i = 0; i < request->num_sge; ++i) {
    if (request->sg_list[i].length == 0) object("some devices read a length of zero as 2 GiB");
    if (is_inline && request->sg_list[i].length > bnxt_re_inline_limit) object("too much inline data");
  }
  if (request->opcode == IBV_WR_RDMA_READ && request->sg_list[0].length != 0 && request->num_sge == 0)
    object("irdma uses the first element of an empty read");
  if (vendor != 0 && (request->send_flags & IBV_SEND_SIGNALED) == 0)
    object("irdma, bnxt_re and qedr flush unsignalled requests that have succeeded");
}

static int post_send(struct ibv_qp* qp, struct ibv_send_wr* first, struct ibv_send_wr** refused) {
  for (const struct ibv_send_wr* request = first; request != NULL; request = request->next) {
    if (qp->context->device->transport_type == IBV_TRANSPORT_IWARP) {
      inspect_iwarp_request(request);
    } else {
      inspect_send(request);
    }
  }
  return driver.post_send(qp, first, refused);
}

static int post_recv(struct ibv_qp* qp, struct ibv_recv_wr* request, struct ibv_recv_wr** refused) {
  if (request->num_sge == 0) object("irdma and bnxt_re give a receive with no element an earlier buffer");
  if (qp->state != IBV_QPS_ERR) return driver.post_recv(qp, request, refused);
  // As bnxt_re does.
  *refused = request;
  return EINVAL;
}

static int poll_cq(struct ibv_cq* cq, int count, struct ibv_wc* completions) {
  if (cq != flushed_cq || short_polls == 0) return driver.poll_cq(cq, count, completions);
  --short_polls;
  return 0;
}

int ibv_query_device(struct ibv_context* context, struct ibv_device_attr* attributes) {
  const int result = REAL(ibv_query_device)(context, attributes);
  const char* claimed = getenv("PICKY_VENDOR");
  if (claimed != NULL) attributes->vendor_id = vendor = (uint32_t)strtoul(claimed, NULL, 0);
  if (getenv("PICKY_NO_SRQ") != NULL)
    attributes->max_srq = attributes->max_srq_wr = attributes->max_srq_sge = 0;
  const char* most_entries = getenv("PICKY_MAX_CQE");
  if (most_entries != NULL) attributes->max_cqe = (int)strtol(most_entries, NULL, 0);
  return result;
}

struct ibv_qp* ibv_create_qp(struct ibv_pd* pd, struct ibv_qp_init_attr* attributes) {
  // bnxt_re refuses without setting errno.
  if (attributes->cap.max_inline_data > bnxt_re_inline_limit) return NULL;
  struct ibv_context_ops* operations = &pd->context->ops;
  if (operations->post_send != post_send) {
    driver = *operations;
    operations->post_send = post_send;
    operations->post_recv = post_recv;
    operations->poll_cq = poll_cq;
  }
  allocate_own_queue();
  if (attributes->srq != NULL && getenv("PICKY_NO_SRQ") != NULL)
    object("this device has no shared receive queues");
  struct ibv_qp* qp = REAL(ibv_create_qp)(pd, attributes);
  if (attributes->cap.max_inline_data > bnxt_re_inline_limit)
    attributes->cap.max_inline_data = bnxt_re_inline_limit;
  return qp;
}

int ibv_modify_qp(struct ibv_qp* qp, struct ibv_qp_attr* attributes, int mask) {
  if (vendor == intel && (mask & IBV_QP_STATE) != 0 && attributes->qp_state == IBV_QPS_ERR) {
    flushed_cq = qp->recv_cq;
    // One for each of its work queues.
    short_polls = 2;
  }
  return REAL(ibv_modify_qp)(qp, attributes, mask);
}

// hns, qedr and old bnxt_re cannot.
int ibv_resize_cq(struct ibv_cq* cq, int entries) {
  (void)cq;
  (void)entries;
  return EOPNOTSUPP;
}
