// SPDX-License-Identifier: BSD-2-Clause
// The rules of iWARP that siw does not enforce, as they bind an RDM endpoint.
#define _GNU_SOURCE
#include <pthread.h>
#include <search.h>
#include <stdlib.h>

#include "test/quirks/picky.h"

// A registration that a peer may write to.
struct Sink {
  uint32_t key;
  // The end of the latest read into it.
  uint64_t read_up_to;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void* sinks;

static int compare_keys(const void* left, const void* right) {
  const uint32_t first = ((const struct Sink*)left)->key;
  const uint32_t second = ((const struct Sink*)right)->key;
  return (first > second) - (first < second);
}

static struct Sink* find_sink(uint32_t key) {
  struct Sink** found = tfind(&(struct Sink){.key = key}, &sinks, compare_keys);
  return found != NULL ? *found : NULL;
}

// ibv_reg_mr comes here when its rights are not a constant.
struct ibv_mr* ibv_reg_mr_iova2(struct ibv_pd* pd, void* addr, size_t length, uint64_t iova,
                                unsigned access) {
  struct ibv_mr* mr =
      ((__typeof__(ibv_reg_mr_iova2)*)dlsym(RTLD_NEXT, "ibv_reg_mr_iova2"))(pd, addr, length, iova, access);
  if (mr == NULL) return NULL;
  pthread_mutex_lock(&lock);
  struct Sink* sink = find_sink(mr->lkey);
  if (sink == NULL) {
    sink = calloc(1, sizeof *sink);
    if (sink == NULL) object("memory ran out");
    sink->key = mr->lkey;
    tsearch(sink, &sinks, compare_keys);
  }
  sink->read_up_to = (access & IBV_ACCESS_REMOTE_WRITE) != 0 ? 0 : UINT64_MAX;
  pthread_mutex_unlock(&lock);
  return mr;
}

static void inspect_read(const struct ibv_send_wr* request) {
  if (request->num_sge != 1) object("an iWARP read has exactly one part");
  const struct ibv_sge part = request->sg_list[0];
  if (part.length == 0) object("siw answers an empty read wrongly when it is busy");
  pthread_mutex_lock(&lock);
  struct Sink* sink = find_sink(part.lkey);
  if (sink == NULL || sink->read_up_to == UINT64_MAX)
    object("the sink of an iWARP read needs a remote right");
  if (part.addr < sink->read_up_to) object("a sink was used again, so its remote right outlived its read");
  // A scratch byte may serve for good.
  if (part.length > 1) sink->read_up_to = part.addr + part.length;
  pthread_mutex_unlock(&lock);
}

void inspect_iwarp_request(const struct ibv_send_wr* request) {
  if (request->opcode == IBV_WR_RDMA_READ) {
    inspect_read(request);
  } else if (request->opcode == IBV_WR_SEND_WITH_IMM || request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
    object("iWARP has no immediate data");
  } else if ((request->send_flags & IBV_SEND_SIGNALED) != 0) {
    object("on iWARP, the completion of a send or a write does not show that the peer has it");
  }
}
