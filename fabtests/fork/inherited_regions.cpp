// SPDX-License-Identifier: BSD-2-Clause
// A child uses the memory regions that its parent registered.
#include <rdma/fi_rma.h>

#include <list>
#include <string>

#include "fabtests/common/sanitizer.hpp"
#include "fabtests/fork/probes.hpp"
#include "fabtests/fork/session.hpp"

namespace fabtests::fork_suite {
namespace {

constexpr size_t mib = size_t{1} << 20;

void descriptor(const Context& context) {
  Client parent(context);
  Session& session = parent.session;
  const Buffer target(parent.domain, window_size);
  fill_pattern(target.slice(), 1);
  const auto read_window = [&] {
    session.endpoint().read(target.slice(), session.window());
    check_pattern(target.slice(), window_seed, "what an RDMA read fetched");
  };
  in_child([&] {
    session.resume();
    read_window();
  });
  check_pattern(target.slice(), 1, "the parent's buffer, after the child's RDMA read");
  read_window();
}

void key(const Context& context) {
  Client parent(context);
  Session& session = parent.session;
  const Buffer exposed(parent.domain, window_size, any_access);
  const RemoteSlice parents = exposed.remote();
  const auto be_read_and_written = [&](RemoteSlice remote, uint64_t seed) {
    fill_pattern(exposed.slice(), seed);
    session.ask(Request::read, remote, exposed.size(), seed);
    session.ask(Request::write, remote, exposed.size(), seed + 1);
    check_pattern(exposed.slice(), seed + 1, "what an RDMA write stored");
  };
  be_read_and_written(parents, 10);
  in_child([&] {
    session.resume();
    be_read_and_written(parent.domain.type() == FI_EP_MSG ? exposed.remote() : parents, 20);
  });
  check_pattern(exposed.slice(), 11, "the parent's buffer, after a write to the child's");
  be_read_and_written(parents, 30);
}

// Far from where the kernel puts mappings, so that nothing fills the hole that unmapping it leaves.
char* map_out_of_the_way(size_t size) {
  // ASan keeps the low addresses for itself.
  const uintptr_t hint = uintptr_t{1} << (FABTESTS_SANITIZED ? 45 : 36);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  void* data =
      mmap(reinterpret_cast<void*>(hint), size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(data != MAP_FAILED, "mmap failed");
  return static_cast<char*>(data);
}

void unmapped_region(const Context& context) {
  Client parent(context);
  Session& session = parent.session;
  char* memory = map_out_of_the_way(2 * window_size);
  const Region local(parent.domain, memory, window_size);
  const Region remote(parent.domain, memory + window_size, window_size, any_access);
  in_child([&] {
    check_errno(munmap(memory, 2 * window_size), "munmap");
    session.resume();
    session.converse();
    Endpoint& endpoint = session.endpoint();
    for (const Slice gone : {local.slice(), remote.slice()}) {
      Operation read;
      const auto [address, key] = session.window();
      const ssize_t result =
          fi_read(endpoint.get(), gone.data, gone.size, gone.desc, endpoint.peer(), address, key, &read);
      require(result != -FI_EAGAIN, "a read into unmapped memory asks to be tried again");
      require(result < 0 || endpoint.await(read) != 0, "a read into unmapped memory succeeded");
      session.converse();
    }
  });
  session.endpoint().read(local.slice(), session.window());
  check_pattern(local.slice(), window_seed, "the parent's RDMA read");
}

void unused_regions(const Context& context) {
  const size_t each = 4 * mib;
  const size_t count = context.full ? 64 : 2;
  Client parent(context);
  parent.session.converse();
  const size_t needed = pinned_bytes();

  // A MSG domain registers remotely accessible regions again at once, since a key can be read without a call.
  const uint64_t access = parent.domain.type() == FI_EP_RDM ? any_access : local_access;
  std::list<Buffer> unused;
  try {
    while (unused.size() < count) unused.emplace_back(parent.domain, each, access);
  } catch (const Failure& failure) {
    if (failure.code() == FI_ENOMEM) throw Skip("ulimit -l is too low for the regions");
    throw;
  }
  if (pinned_bytes() < count * each) throw Skip("the provider pins nothing");

  in_child([&] {
    parent.session.resume();
    parent.session.converse();
    const size_t pinned = pinned_bytes();
    if (pinned >= needed + each) fail("the child pins " + std::to_string(pinned / mib) + " MiB");
  });
  parent.session.converse();
}

void cache_after_fork(const Context& context) {
  Client parent(context, get_info_without_local_mr(context));
  Session& session = parent.session;
  const size_t size = session.capacity();
  const Mapping memory(2 * size);
  const auto use = [&] { session.round_trip(memory.slice().part(0, size), memory.slice().part(size, size)); };
  const auto use_and_remap = [&] {
    use();
    const int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
    check_errno(munmap(memory.data(), memory.size()), "munmap");
    require(mmap(memory.data(), memory.size(), PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED,
            "mmap failed");
    use();
    check_errno(madvise(memory.data(), memory.size(), MADV_DONTNEED), "madvise");
    use();
  };
  use();
  Child child([&](const Channel&) { use_and_remap(); });
  use_and_remap();
  child.join("child", child_deadline());
  use();
}

constexpr Case cases[] = {
    {"inherit/descriptor", on_reliable | inherits, descriptor,
     "an RDMA read into an inherited region lands in the child's memory, and only there"},
    {"inherit/key", on_reliable | inherits, key,
     "a peer reads and writes the child's copy of a region (RDM: with the parent's key)"},
    {"inherit/unmapped-region", on_reliable | inherits, unmapped_region,
     "a region whose memory is gone fails only the operations that name it"},
    {"inherit/unused-regions", on_any | inherits, unused_regions,
     "a child pins none of the regions that it does not use"},
    {"inherit/cache", on_rdm | inherits, cache_after_fork,
     "cached registrations are never stale in either process, through fork, munmap and MADV_DONTNEED"},
};

}  // namespace

std::span<const Case> inherited_region_cases() {
  return cases;
}

}  // namespace fabtests::fork_suite
