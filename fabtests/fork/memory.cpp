// SPDX-License-Identifier: BSD-2-Clause
// Registered memory, and the memory around it, is right in both processes.
#include "fabtests/fork/memory.hpp"

#include <sys/utsname.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <string>
#include <thread>

#include "fabtests/fork/probes.hpp"

namespace fabtests::fork_suite {
namespace {

constexpr size_t kib = 1024;

size_t page_size() {
  return static_cast<size_t>(sysconf(_SC_PAGESIZE));
}

uintptr_t page_of(const void* address) {
  return reinterpret_cast<uintptr_t>(address) / page_size();
}

Slice slice_of(std::vector<char>& bytes) {
  return {bytes.data(), bytes.size(), nullptr};
}

std::vector<char> patterned(size_t size, uint64_t seed) {
  std::vector<char> bytes(size);
  fill_pattern(slice_of(bytes), seed);
  return bytes;
}

void churn_heap() {
  std::list<std::vector<char>> blocks;
  for (size_t size = 1; size < 64 * kib; size = size * 3 / 2 + 1) blocks.push_back(patterned(size, size));
  for (auto& block : blocks) check_pattern(slice_of(block), block.size(), "a new allocation");
}

void map_over(char* address, size_t size, int flags) {
  flags |= MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
  require(mmap(address, size, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED, "mmap failed");
}

void heap_neighbours(const Context& context) {
  Client parent(context);
  check_heap_across_fork(parent);
}

// In a threaded process, glibc's fork walks every arena and every FILE in the child before any handler runs.
void heap_with_threads(const Context& context) {
  Client parent(context);
  std::vector<char> near_arena;
  std::atomic<bool> allocated{false};
  const std::jthread allocator([&](const std::stop_token& stop) {
    near_arena = patterned(200, 1);
    for (allocated = true; !stop.stop_requested(); usleep(500)) patterned(5000, 2);
  });
  for (Deadline deadline; !allocated;) deadline.pause("the second thread");

  std::list<std::vector<char>> tries;
  FILE* file = nullptr;
  do {
    require(tries.size() < 200, "no FILE came to share a page with a buffer");
    tries.push_back(patterned(470, 3));
    file = std::fopen("/dev/null", "we");
    require(file != nullptr, "fopen failed");
  } while (page_of(file) != page_of(tries.back().data()));

  const Region by_arena(parent.domain, near_arena.data(), near_arena.size());
  const Region by_file(parent.domain, tries.back().data(), tries.back().size());
  in_child([&] {
    check_pattern(by_arena.slice(), 1, "the buffer beside the thread's arena");
    check_pattern(by_file.slice(), 3, "the buffer beside the FILE");
    require(std::fputs("still here", file) >= 0 && std::fclose(file) == 0, "the FILE no longer works");
    churn_heap();
  });
  check_heap_across_fork(parent);
}

void private_pages(const Context& context) {
  Client parent(context);
  check_region_across_fork(parent.session, Buffer(parent.domain, 512 * kib));
}

void shared_mapping(const Context& context) {
  Client parent(context);
  const size_t size = parent.session.capacity();
  const Buffer shared(parent.domain, 2 * size, local_access, MAP_SHARED);
  fill_pattern(shared.slice(), 1);
  Child child([&](const Channel& channel) {
    check_pattern(shared.slice(), 1, "the shared buffer");
    fill_pattern(shared.slice(), 2);
    channel.notify();
    channel.await();
    check_pattern(shared.slice(), 3, "what the parent wrote to the shared buffer");
  });
  if (!child.channel().readable(Deadline().milliseconds_left()) || child.finished()) child.join();
  if (!has_pattern(shared.slice(), 2)) {
    if (child.wait(Deadline(1)).kind == Outcome::Kind::signalled) child.join();
    fail("the parent does not see what the child wrote to the shared buffer");
  }
  parent.session.round_trip(shared.slice(0, size), shared.slice(size, size));
  fill_pattern(shared.slice(), 3);
  child.channel().notify();
  child.join();
}

void huge_pages(const Context& context) {
  const size_t huge = require_huge_pages(4);
  Client parent(context);
  check_region_across_fork(parent.session,
                           Buffer(parent.domain, 2 * huge, local_access, MAP_PRIVATE | MAP_HUGETLB));
}

// Part of a huge page, and then a range that runs from ordinary pages into a huge one.
void huge_page_parts(const Context& context) {
  const size_t huge = require_huge_pages(2);
  Client parent(context);
  const Mapping space(3 * huge);
  char* start = space.data() + 2 * huge - reinterpret_cast<uintptr_t>(space.data()) % huge;
  map_over(start, huge, MAP_HUGETLB);
  const Slice rest{start + huge / 2, huge / 2, nullptr};
  fill_pattern(rest, 1);
  const size_t size = 300 * kib;
  for (char* first : {start + 5000, start - size / 2}) {
    const Region region(parent.domain, first, size);
    check_region_across_fork(parent.session, region);
    in_child([&] { check_pattern(rest, 1, "the rest of the huge page"); });
  }
}

void huge_heap(const Context& context) {
  require_huge_pages(8);
  Client parent(context);
  // The first comes from the heap, beside the process's other data; the second is mapped by itself.
  for (const size_t size : {100 * kib, 1024 * kib}) {
    std::vector<char> buffer(size);
    if (page_size_at(buffer.data()) == page_size()) throw Skip("this malloc does not use huge pages");
    check_region_across_fork(parent.session, Region(parent.domain, buffer.data(), size));
  }
  check_heap_across_fork(parent);
}

void reused_address(const Context& context) {
  // Some kernels without copy-on-fork go wrong only on huge pages.
  const size_t huge = free_huge_page_size(3);
  const size_t size = huge != 0 ? huge : 512 * kib;
  const int kind = huge != 0 ? MAP_HUGETLB : 0;
  Client parent(context);
  const Mapping memory(size, MAP_PRIVATE | kind);
  Region stale(parent.domain, memory.data(), size);
  check_errno(munmap(memory.data(), size), "munmap");
  map_over(memory.data(), size, kind);
  const Region fresh(parent.domain, memory.data(), size);
  check_region_across_fork(parent.session, fresh);
  stale.close();
  check_region_across_fork(parent.session, fresh);
}

void sent_buffer(const Context& context) {
  Client parent(context, get_info_without_local_mr(context));
  const size_t size = parent.session.capacity();
  const Mapping mapped(size);
  std::vector<char> heap(size);
  parent.session.round_trip(slice_of(heap), mapped.slice());
  parent.session.round_trip(mapped.slice(), slice_of(heap));
  fill_pattern(mapped.slice(), 1);
  fill_pattern(slice_of(heap), 2);
  in_child([&] {
    check_pattern(mapped.slice(), 1, "the mapped buffer");
    check_pattern(slice_of(heap), 2, "the heap buffer");
    churn_heap();
  });
  parent.session.round_trip(slice_of(heap), mapped.slice());
}

// Linux 5.13 and later need no advice, unless a variable asks for it.
bool advice_is_needless() {
  utsname system{};
  check_errno(uname(&system), "uname");
  return strverscmp(system.release, "5.13") >= 0 && std::getenv("RDMAV_FORK_SAFE") == nullptr &&
         std::getenv("IBV_FORK_SAFE") == nullptr && std::getenv("FI_FORKVERBS_FORK_MODE") == nullptr;
}

void scatter_regions(Client& parent, size_t wanted, uint64_t access, size_t spare_mappings) {
  const size_t stride = 2 * page_size();
  const Mapping memory(wanted * stride);
  const size_t mappings = mapping_count();
  std::list<Region> regions;
  try {
    while (regions.size() < wanted) {
      char* page = memory.data() + regions.size() * stride;
      fill_pattern(regions.emplace_back(parent.domain, page, page_size(), access).slice(), page_of(page));
    }
  } catch (const Failure& failure) {
    // A limit may end it, as long as the process is sound once some are closed.
    if (failure.code() != FI_ENOMEM || regions.empty()) throw;
    for (size_t closing = regions.size() / 2; closing > 0; --closing) regions.pop_back();
  }
  require(!advice_is_needless() || mapping_count() < mappings + spare_mappings,
          "registering splits mappings, on a kernel that does not need it");
  in_child([&] {
    for (const Region& region : regions)
      check_pattern(region.slice(), page_of(region.data()), "a registered page");
  });
  parent.session.converse();
}

void many_regions(const Context& context) {
  const size_t wanted = context.full ? 40000 : 200;
  Client parent(context);
  if (parent.domain.type() != FI_EP_DGRAM) scatter_regions(parent, wanted, any_access, 32);
  // A registration cache splits the mappings that it watches, and must stay well under the usual limit.
  constexpr size_t usual_max_map_count = 65530;
  scatter_regions(parent, wanted, local_access, usual_max_map_count / 4);
}

// A page that the fork copied, in the kernel or in a handler, is the child's alone from the start.
void pools_not_copied(const Context& context) {
  const Domain domain(context.options);
  Pair first(domain);
  Pair second(domain);
  for (Pair* pair : {&first, &second}) exchange(pair->client(), pair->server(), 4 * kib, 1);
  if (pinned_bytes() == 0) throw Skip("the provider pins nothing");
  in_child([] {
    const size_t copied = proc_bytes("/proc/self/smaps_rollup", "Private_Dirty");
    if (copied > 512 * kib) fail("the fork copied " + std::to_string(copied / kib) + " KiB");
  });
  exchange(first.client(), first.server(), 4 * kib, 2);
}

constexpr Case cases[] = {
    {"memory/private-pages", on_any, private_pages, "each process has its own data in a registered mapping"},
    {"memory/heap", on_any, heap_neighbours,
     "a child checks an unaligned registered heap buffer and its neighbours, frees them and allocates"},
    {"memory/heap-threaded", on_any, heap_with_threads,
     "the same, with a second thread allocating, and a FILE and an arena on registered pages"},
    {"memory/shared", on_any, shared_mapping, "registered MAP_SHARED memory stays shared"},
    {"memory/huge-pages", on_any, huge_pages,
     "the parent writes to and receives into private huge pages after a fork"},
    {"memory/huge-page-parts", on_any, huge_page_parts,
     "part of a huge page, and a range that straddles two page sizes"},
    {"memory/huge-heap", on_any, huge_heap, "buffers from a malloc that uses huge pages",
     "GLIBC_TUNABLES=glibc.malloc.hugetlb=2"},
    {"memory/reused-address", on_any, reused_address,
     "memory mapped where a stale registration lies is still protected"},
    {"memory/sent-buffer", on_rdm, sent_buffer,
     "a child reads unregistered buffers that its parent sent earlier"},
    {"memory/many-regions", on_any, many_regions,
     "many scattered regions split no mapping needlessly, and reach the child"},
    {"memory/pools-not-copied", on_rdm, pools_not_copied, "a fork does not copy the provider's own buffers"},
};

}  // namespace

size_t require_huge_pages(size_t count) {
  const size_t size = free_huge_page_size(count);
  if (size == 0) throw Skip("it needs " + std::to_string(count) + " free huge pages (vm.nr_hugepages)");
  return size;
}

void check_heap_across_fork(Client& parent) {
  // Of many equal blocks, the last ones lie side by side, whatever gaps the heap began with.
  constexpr size_t count = 32;
  constexpr size_t size = 6000;
  std::vector<std::vector<char>> blocks(count);
  for (size_t i = 0; i < count; ++i) blocks[i] = patterned(size, i);
  Region region(parent.domain, blocks[count - 2].data() + 3, size - 10);

  in_child([&] {
    for (size_t i = 0; i < count; ++i) check_pattern(slice_of(blocks[i]), i, "the heap");
    blocks.clear();
    churn_heap();
  });
  check_region_across_fork(parent.session, region);
  check_pattern(slice_of(blocks[count - 3]), count - 3, "the parent's heap");
  check_pattern(slice_of(blocks[count - 1]), count - 1, "the parent's heap");
}

void check_region_across_fork(Session& session, const Region& region) {
  const size_t size = std::min(session.capacity(), region.size() / 2);
  const Slice first = region.slice(0, size);
  const Slice last = region.slice(region.size() - size, size);
  fill_pattern(region.slice(), 1);
  Child child([&](const Channel& channel) {
    channel.await(child_deadline());
    check_pattern(region.slice(), 1, "its copy of the registered buffer");
  });
  // Under copy-on-write, this would move the parent off the pages that the NIC knows.
  fill_pattern(region.slice(), 2);
  session.arm(last);
  session.round_trip();
  session.round_trip(last, first);
  if (!child.finished()) child.channel().notify();
  child.join();
}

std::span<const Case> memory_cases() {
  return cases;
}

}  // namespace fabtests::fork_suite
