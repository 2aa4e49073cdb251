// SPDX-License-Identifier: BSD-2-Clause
#include "test/faults/failing_calls.hpp"

#include <dlfcn.h>
#include <rdma/rdma_cma.h>

#include <atomic>
#include <cerrno>
#include <cstring>
#include <type_traits>

#include "fabtests/common/sanitizer.hpp"

namespace faults {
namespace {

std::atomic<Calls> failing;
std::atomic<long> countdown;
std::atomic<bool> has_failed;
std::atomic<bool> keeps_failing;
std::atomic<long> allocations;

bool is_next_to_fail(Calls calls) {
  if (countdown <= 0 || failing != calls || --countdown != 0) return false;
  has_failed = true;
  if (keeps_failing) countdown = 1;
  errno = ENOMEM;
  return true;
}

// `refusal` is how the function reports a failure.
template <class Result, class... Arguments>
Result call_or_fail(const char* name, Result refusal, Arguments... arguments) {
  if (is_next_to_fail(Calls::rdma_core)) return refusal;
  return reinterpret_cast<Result (*)(Arguments...)>(dlsym(RTLD_NEXT, name))(arguments...);
}

// Posting is inline, through the context's table, which is the same for every context of one driver.
ibv_context_ops driver;

template <auto entry, class Queue, class Request>
int post_or_fail(Queue* queue, Request* request, Request** refused) {
  if (!is_next_to_fail(Calls::rdma_core)) return (driver.*entry)(queue, request, refused);
  *refused = request;
  return ENOMEM;
}

ibv_context* with_failing_posts(ibv_context* context) {
  if (context == nullptr) return nullptr;
  driver = context->ops;
  context->ops.post_send = post_or_fail<&ibv_context_ops::post_send>;
  context->ops.post_recv = post_or_fail<&ibv_context_ops::post_recv>;
  context->ops.post_srq_recv = post_or_fail<&ibv_context_ops::post_srq_recv>;
  return context;
}

template <class Allocate>
void* allocate_or_fail(Allocate allocate) {
  void* block = is_next_to_fail(Calls::allocations) ? nullptr : allocate();
  allocations += block != nullptr ? 1 : 0;
  return block;
}

}  // namespace

bool can_fail(Calls calls) {
  return FABTESTS_SANITIZED == 0 || calls != Calls::allocations;
}

void fail_nth(Calls calls, size_t n) {
  has_failed = false;
  failing = calls;
  countdown = static_cast<long>(n);
}

void fail_allocations_from(size_t n) {
  keeps_failing = true;
  fail_nth(Calls::allocations, n);
}

bool stop_failing() {
  keeps_failing = false;
  countdown = 0;
  return has_failed;
}

long live_allocations() {
  return allocations;
}

}  // namespace faults

// The names and signatures are the libraries'.
// NOLINTBEGIN
#pragma GCC visibility push(default)
extern "C" {

#if !FABTESTS_SANITIZED
void* __libc_malloc(size_t);
void* __libc_calloc(size_t, size_t);
void* __libc_realloc(void*, size_t);
void* __libc_memalign(size_t, size_t);
void __libc_free(void*);

void* malloc(size_t size) noexcept {
  return faults::allocate_or_fail([=] { return __libc_malloc(size); });
}
void* calloc(size_t count, size_t size) noexcept {
  return faults::allocate_or_fail([=] { return __libc_calloc(count, size); });
}
void* aligned_alloc(size_t alignment, size_t size) noexcept {
  return faults::allocate_or_fail([=] { return __libc_memalign(alignment, size); });
}
void* memalign(size_t alignment, size_t size) noexcept {
  return aligned_alloc(alignment, size);
}
int posix_memalign(void** block, size_t alignment, size_t size) noexcept {
  void* allocated = aligned_alloc(alignment, size);
  if (allocated == nullptr) return ENOMEM;
  *block = allocated;
  return 0;
}
void* realloc(void* old, size_t size) noexcept {
  void* block = faults::allocate_or_fail([=] { return __libc_realloc(old, size != 0 ? size : 1); });
  faults::allocations -= old != nullptr && block != nullptr ? 1 : 0;
  return block;
}
// libfabric's fi_getinfo crashes if its own copy of a provider's name fails, so its copies never do.
char* strdup(const char* text) noexcept {
  Dl_info caller{};
  const bool is_spared = dladdr(__builtin_return_address(0), &caller) != 0 &&
                         std::strstr(caller.dli_fname, "/libfabric.so") != nullptr;
  const size_t size = std::strlen(text) + 1;
  void* copy = is_spared ? __libc_malloc(size) : malloc(size);
  faults::allocations += is_spared && copy != nullptr ? 1 : 0;
  return copy != nullptr ? static_cast<char*>(std::memcpy(copy, text, size)) : nullptr;
}
void free(void* block) noexcept {
  faults::allocations -= block != nullptr ? 1 : 0;
  __libc_free(block);
}
#endif

#define FALLIBLE(Result, name, refusal, parameters, ...)                            \
  std::type_identity_t<Result>(name) parameters {                                   \
    return faults::call_or_fail<Result>(#name, refusal __VA_OPT__(, ) __VA_ARGS__); \
  }

ibv_context* ibv_open_device(ibv_device* device) {
  return faults::with_failing_posts(faults::call_or_fail<ibv_context*>("ibv_open_device", nullptr, device));
}

// clang-format off
FALLIBLE(ibv_device**, ibv_get_device_list, nullptr, (int* a), a)
FALLIBLE(int, ibv_query_device, ENOMEM, (ibv_context* a, ibv_device_attr* b), a, b)
FALLIBLE(int, ibv_query_gid, -1, (ibv_context* a, uint8_t b, int c, ibv_gid* d), a, b, c, d)
FALLIBLE(int, ibv_query_pkey, -1, (ibv_context* a, uint8_t b, int c, __be16* d), a, b, c, d)
FALLIBLE(ibv_pd*, ibv_alloc_pd, nullptr, (ibv_context* a), a)
FALLIBLE(ibv_mr*, ibv_reg_mr, nullptr, (ibv_pd* a, void* b, size_t c, int d), a, b, c, d)
FALLIBLE(ibv_mr*, ibv_reg_mr_iova2, nullptr, (ibv_pd* a, void* b, size_t c, uint64_t d, unsigned e), a, b, c, d, e)
FALLIBLE(ibv_comp_channel*, ibv_create_comp_channel, nullptr, (ibv_context* a), a)
FALLIBLE(ibv_cq*, ibv_create_cq, nullptr, (ibv_context* a, int b, void* c, ibv_comp_channel* d, int e), a, b, c, d, e)
FALLIBLE(int, ibv_resize_cq, ENOMEM, (ibv_cq* a, int b), a, b)
FALLIBLE(ibv_srq*, ibv_create_srq, nullptr, (ibv_pd* a, ibv_srq_init_attr* b), a, b)
FALLIBLE(ibv_qp*, ibv_create_qp, nullptr, (ibv_pd* a, ibv_qp_init_attr* b), a, b)
FALLIBLE(int, ibv_modify_qp, ENOMEM, (ibv_qp* a, ibv_qp_attr* b, int c), a, b, c)
FALLIBLE(rdma_event_channel*, rdma_create_event_channel, nullptr, ())
FALLIBLE(int, rdma_create_id, -1, (rdma_event_channel* a, rdma_cm_id** b, void* c, rdma_port_space d), a, b, c, d)
FALLIBLE(int, rdma_bind_addr, -1, (rdma_cm_id* a, sockaddr* b), a, b)
FALLIBLE(int, rdma_listen, -1, (rdma_cm_id* a, int b), a, b)
FALLIBLE(int, rdma_migrate_id, -1, (rdma_cm_id* a, rdma_event_channel* b), a, b)
FALLIBLE(int, rdma_resolve_addr, -1, (rdma_cm_id* a, sockaddr* b, sockaddr* c, int d), a, b, c, d)
FALLIBLE(int, rdma_resolve_route, -1, (rdma_cm_id* a, int b), a, b)
FALLIBLE(int, rdma_init_qp_attr, -1, (rdma_cm_id* a, ibv_qp_attr* b, int* c), a, b, c)
FALLIBLE(int, rdma_connect, -1, (rdma_cm_id* a, rdma_conn_param* b), a, b)
FALLIBLE(int, rdma_accept, -1, (rdma_cm_id* a, rdma_conn_param* b), a, b)
FALLIBLE(int, rdma_establish, -1, (rdma_cm_id* a), a)
FALLIBLE(int, rdma_disconnect, -1, (rdma_cm_id* a), a)
// clang-format on
}
#pragma GCC visibility pop
// NOLINTEND
