// SPDX-License-Identifier: BSD-2-Clause
// What the parts of the picky driver share.
#pragma once

#include <dlfcn.h>
#include <infiniband/verbs.h>

#define REAL(function) ((__typeof__(function)*)dlvsym(RTLD_NEXT, #function, "IBVERBS_1.1"))

// Ends the process, naming the habit that the caller ran into.
_Noreturn void object(const char* habit);

// In picky_iwarp.c and picky_memory.c.
void inspect_iwarp_request(const struct ibv_send_wr* request);
void allocate_own_queue(void);
