// SPDX-License-Identifier: BSD-2-Clause
// Preloaded, this gives any device the habits of drivers that are stricter than Soft-RoCE, as their source
// in rdma-core 44 shows them. It imitates only these, and is no test of those drivers.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

enum { bnxt_re_inline_limit = 96 };

static int (*driver_post_send)(struct ibv_qp*, struct ibv_send_wr*, struct ibv_send_wr**);

static void object(const char* habit) {
  fprintf(stderr, "picky_driver: %s\n", habit);
  abort();
}

static int post_send(struct ibv_qp* qp, struct ibv_send_wr* first, struct ibv_send_wr** refused) {
  for (const struct ibv_send_wr* request = first; request != NULL; request = request->next) {
    const int is_inline = (request->send_flags & IBV_SEND_INLINE) != 0;
    if (is_inline && request->num_sge > 1) object("bnxt_re garbles inline data that comes in several parts");
    for (int i = 0; i < request->num_sge; ++i) {
      if (request->sg_list[i].length == 0) object("some devices read a length of zero as 2 GiB");
      if (is_inline && request->sg_list[i].length > bnxt_re_inline_limit) object("too much inline data");
    }
  }
  return driver_post_send(qp, first, refused);
}

struct ibv_qp* ibv_create_qp(struct ibv_pd* pd, struct ibv_qp_init_attr* attributes) {
  // bnxt_re refuses without setting errno.
  if (attributes->cap.max_inline_data > bnxt_re_inline_limit) return NULL;
  if (pd->context->ops.post_send != post_send) {
    driver_post_send = pd->context->ops.post_send;
    pd->context->ops.post_send = post_send;
  }
  __typeof__(ibv_create_qp)* create = (__typeof__(create))dlvsym(RTLD_NEXT, "ibv_create_qp", "IBVERBS_1.1");
  struct ibv_qp* qp = create(pd, attributes);
  if (attributes->cap.max_inline_data > bnxt_re_inline_limit)
    attributes->cap.max_inline_data = bnxt_re_inline_limit;
  return qp;
}

// bnxt_re cannot.
int ibv_resize_cq(struct ibv_cq* cq, int entries) {
  (void)cq;
  (void)entries;
  return EOPNOTSUPP;
}
