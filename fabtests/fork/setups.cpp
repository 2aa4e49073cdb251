// SPDX-License-Identifier: BSD-2-Clause
// The process or the host is not as the provider would have arranged it.
#include <dlfcn.h>
#include <linux/filter.h>
#include <linux/netlink.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <bit>
#include <cerrno>
#include <cstddef>
#include <cstdlib>
#include <iterator>

#include "fabtests/fork/memory.hpp"
#include "fabtests/fork/probes.hpp"

namespace fabtests::fork_suite {
namespace {

// Plays another library in the process. The suite itself is not linked with libibverbs.
template <class Result, class... Arguments>
Result call_verbs(const char* name, Arguments... arguments) {
  void* library = dlopen("libibverbs.so.1", RTLD_NOW);
  void* function = library != nullptr ? dlsym(library, name) : nullptr;
  if (function == nullptr) throw Skip("libibverbs is not installed");
  return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
}

void check_memory_and_child(const Context& context, Client& parent) {
  check_heap_across_fork(parent);
  if (const size_t huge = free_huge_page_size(2); huge != 0) {
    const Mapping page(huge, MAP_PRIVATE | MAP_HUGETLB);
    check_region_across_fork(parent.session, Region(parent.domain, page.data() + 100, huge / 2));
  }
  in_child([&] { talk_as_child(context, parent.session); });
  parent.session.converse();
}

void open_and_check(const Context& context) {
  Client parent(context);
  check_memory_and_child(context, parent);
}

// After a registration, ibv_fork_init refuses to start.
void verbs_used_first(const Context& context) {
  void** devices = call_verbs<void**>("ibv_get_device_list", static_cast<int*>(nullptr));
  if (devices == nullptr || devices[0] == nullptr) throw Skip("there is no RDMA device");
  void* device = call_verbs<void*>("ibv_open_device", devices[0]);
  require(device != nullptr, "ibv_open_device failed");
  void* pd = call_verbs<void*>("ibv_alloc_pd", device);
  require(pd != nullptr, "ibv_alloc_pd failed");
  const Mapping memory(1);
  require(call_verbs<void*>("ibv_reg_mr", pd, memory.data(), memory.size(), 0) != nullptr,
          "ibv_reg_mr failed");
  open_and_check(context);
}

void fork_init_first(const Context& context) {
  check(-call_verbs<int>("ibv_fork_init"), "ibv_fork_init");
  open_and_check(context);
}

void fork_init_later(const Context& context) {
  Info info = get_info(context.options);
  // A provider that has already registered memory makes this fail, which is the other library's to handle.
  call_verbs<int>("ibv_fork_init");
  Client parent(context, std::move(info));
  check_memory_and_child(context, parent);
}

// Makes this process's RDMA netlink sockets fail as they do on a kernel without that family.
void remove_rdma_netlink() {
  constexpr auto argument = [](unsigned index) {
    const unsigned low_half = std::endian::native == std::endian::big ? sizeof(uint32_t) : 0;
    return static_cast<uint32_t>(offsetof(seccomp_data, args) + index * sizeof(uint64_t) + low_half);
  };
  sock_filter steps[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_socket, 0, 5),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, argument(0)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AF_NETLINK, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, argument(2)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, NETLINK_RDMA, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPROTONOSUPPORT),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  const sock_fprog program{std::size(steps), steps};
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
      prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) {
    throw Skip("it needs seccomp filters");
  }
  require(socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_RDMA) < 0, "RDMA netlink is still there");
}

void no_netlink(const Context& context) {
  remove_rdma_netlink();
  open_and_check(context);
}

void no_device(const Context& context) {
  remove_rdma_netlink();
  check_errno(setenv("SYSFS_PATH", "/nonexistent", 1), "setenv");
  const auto find_nothing = [&] {
    try {
      get_info(context.options);
    } catch (const Failure& failure) {
      if (failure.code() == FI_ENODATA) return;
      throw;
    }
    throw Skip("the provider needs no RDMA device");
  };
  find_nothing();
  in_child(find_nothing);
  find_nothing();
}

constexpr Case cases[] = {
    {"setup/verbs-used-first", on_any, verbs_used_first,
     "another library registered memory before libfabric started"},
    {"setup/fork-init-first", on_any, fork_init_first,
     "another library called ibv_fork_init before libfabric started"},
    {"setup/fork-init-later", on_any, fork_init_later,
     "another library calls ibv_fork_init after fi_getinfo"},
    {"setup/no-netlink", on_any, no_netlink, "the kernel has no RDMA netlink to ask about copy-on-fork"},
    {"setup/no-device", on_any, no_device,
     "with no device, fi_getinfo gives FI_ENODATA and fork still works"},
};

}  // namespace

std::span<const Case> setup_cases() {
  return cases;
}

}  // namespace fabtests::fork_suite
