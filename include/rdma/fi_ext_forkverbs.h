/* SPDX-License-Identifier: BSD-2-Clause */
#ifndef FI_EXT_FORKVERBS_H
#define FI_EXT_FORKVERBS_H

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * Extensions of the forkverbs provider; see fi_forkverbs(7). Get them from a fabric or a domain:
 *
 *   struct fi_forkverbs_ops *ops;
 *   fi_open_ops(&domain->fid, FI_FORKVERBS_OPS, 0, (void **)&ops, NULL);
 *
 * Both structures begin with their size, and later releases only add to their ends.
 */
#define FI_FORKVERBS_OPS "forkverbs_ops"

/* How registered memory is carried across a fork. */
enum fi_forkverbs_fork_mode {
  FI_FORKVERBS_MODE_KERNEL = 1,  /* the kernel copies pinned pages */
  FI_FORKVERBS_MODE_MADVISE = 2, /* the provider withholds them, and copies them for the child */
  FI_FORKVERBS_MODE_NONE = 3     /* FI_FORKVERBS_FORK_MODE=none: the provider does nothing */
};

/* Of the calling process, over all its domains. */
struct fi_forkverbs_status {
  /* In: the size of the caller's structure. Out: how many bytes were filled in. */
  size_t size;
  /* An enum fi_forkverbs_fork_mode. */
  uint32_t fork_mode;
  /* 1 if the kernel reports that it copies pinned pages at a fork, whatever the mode. */
  uint32_t kernel_copies_on_fork;
  /* 1 in the process that loaded the provider, and one more with each generation of children. */
  uint64_t epoch;
  /* Bytes registered now. Regions that overlap are each counted. */
  uint64_t pinned_bytes;
  /* Bytes that the provider copied at the latest fork. What the kernel copies is not counted. */
  uint64_t fork_copied_bytes;
  /* The rest only grow, and a child starts from its parent's values. */
  uint64_t revivals;
  uint64_t cache_hits;
  uint64_t cache_misses;
  /* RDM endpoints that were opened or revived on the direct mlx5 path. */
  uint64_t direct_endpoints;
};

struct fi_forkverbs_ops {
  size_t size;

  /* Revives nothing. Returns 0, or -FI_EINVAL if status->size is too small to hold itself. */
  int (*query)(struct fi_forkverbs_status* status);

  /*
   * Rebuilds an inherited domain now, as the child's first call on it otherwise would. Does nothing to one
   * that is the caller's own. Returns 0 or a negative error, after which it may be tried again.
   */
  int (*revive)(struct fid_domain* domain);
};

#ifdef __cplusplus
}
#endif

#endif
