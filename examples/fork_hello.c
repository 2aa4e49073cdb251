/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * A parent opens one endpoint and forks. The child greets it through the endpoint that it inherited.
 *
 *   cc fork_hello.c $(pkg-config --cflags --libs forkverbs) -o fork_hello && ./fork_hello
 */
#include <inttypes.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_ext_forkverbs.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(call) check(call, #call)

static void check(long result, const char* call) {
  if (result >= 0) return;
  fprintf(stderr, "%s: %s; fi_forkverbs_check may know why\n", call, fi_strerror((int)-result));
  exit(1);
}

static ssize_t wait_for_completion(struct fid_cq* cq) {
  struct fi_cq_entry entry;
  ssize_t result = 0;
  while ((result = fi_cq_read(cq, &entry, 1)) == -FI_EAGAIN) sched_yield();
  return result;
}

static void greet(struct fid_domain* domain, struct fid_ep* ep, struct fid_cq* cq, fi_addr_t parent) {
  /* Optional: the send below would revive the domain by itself. */
  struct fi_forkverbs_ops* ops = NULL;
  struct fi_forkverbs_status status = {.size = sizeof status};
  CHECK(fi_open_ops(&domain->fid, FI_FORKVERBS_OPS, 0, (void**)&ops, NULL));
  CHECK(ops->revive(domain));
  CHECK(ops->query(&status));

  char text[64];
  snprintf(text, sizeof text, "hello from epoch %" PRIu64 ", after %" PRIu64 " revival", status.epoch,
           status.revivals);
  CHECK(fi_send(ep, text, strlen(text) + 1, NULL, parent, NULL));
  CHECK(wait_for_completion(cq));
}

int main(void) {
  struct fi_info* hints = fi_allocinfo();
  struct fi_info* info = NULL;
  if (hints == NULL) return 1;
  hints->caps = FI_MSG;
  hints->ep_attr->type = FI_EP_RDM;
  hints->fabric_attr->prov_name = strdup("forkverbs");
  CHECK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));

  struct fid_fabric* fabric = NULL;
  struct fid_domain* domain = NULL;
  struct fid_av* av = NULL;
  struct fid_cq* cq = NULL;
  struct fid_ep* ep = NULL;
  CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
  CHECK(fi_domain(fabric, info, &domain, NULL));
  CHECK(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL));
  CHECK(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT}, &cq, NULL));
  CHECK(fi_endpoint(domain, info, &ep, NULL));
  CHECK(fi_ep_bind(ep, &av->fid, 0));
  CHECK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
  CHECK(fi_enable(ep));

  /* The parent keeps this address, and the child's copy of the endpoint gets another. */
  char name[64];
  size_t length = sizeof name;
  fi_addr_t parent = FI_ADDR_NOTAVAIL;
  CHECK(fi_getname(&ep->fid, name, &length));
  CHECK(fi_av_insert(av, name, 1, &parent, 0, NULL));

  int status = 0;
  const pid_t child = fork();
  CHECK(child < 0 ? -errno : 0);
  if (child == 0) {
    greet(domain, ep, cq, parent);
  } else {
    char text[64];
    CHECK(fi_recv(ep, text, sizeof text, NULL, FI_ADDR_UNSPEC, NULL));
    CHECK(wait_for_completion(cq));
    printf("the parent got: %s\n", text);
    waitpid(child, &status, 0);
  }

  /* Each process closes its own copies. */
  CHECK(fi_close(&ep->fid));
  CHECK(fi_close(&cq->fid));
  CHECK(fi_close(&av->fid));
  CHECK(fi_close(&domain->fid));
  CHECK(fi_close(&fabric->fid));
  fi_freeinfo(info);
  fi_freeinfo(hints);
  return status == 0 ? 0 : 1;
}
