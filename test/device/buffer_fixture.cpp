// SPDX-License-Identifier: BSD-2-Clause
#include "test/device/buffer_fixture.hpp"

#include <fcntl.h>
#include <sys/shm.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <thread>

#include "test/device/buffer_stalls.hpp"

namespace buffer_test {
namespace {

constexpr int read_write = PROT_READ | PROT_WRITE;

std::atomic<uint64_t> next_seed{1};

bool try_to_map(void* start, size_t size) {
  return mmap(start, size, read_write, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == start;
}

// The kernel fills a gap from one end, so nothing else comes to lie in the middle of a vast one.
char* next_lonely_address() {
  constexpr size_t stride = 2 * Place::size;
  constexpr size_t count = 4096;
  static const uintptr_t middle = [] {
    void* gap = mmap(nullptr, 3 * count * stride, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(gap != MAP_FAILED && munmap(gap, 3 * count * stride) == 0, "no room in the address space");
    return (reinterpret_cast<uintptr_t>(gap) / stride + count) * stride;
  }();
  static std::atomic<size_t> taken;
  return reinterpret_cast<char*>(middle + taken++ % count * stride);
}

bool kernel_is_at_least(const char* release) {
  utsname kernel{};
  uname(&kernel);
  return strverscmp(kernel.release, release) >= 0;
}

}  // namespace

bool kernel_allows_caching() {
  return kernel_is_at_least("5.19") && !kernel_is_at_least("6.13");
}

bool kernel_allows_caching_huge_pages() {
  return kernel_is_at_least("5.19");
}

Conversation::Conversation(Conversation* sibling)
    : subject(add({.sibling = sibling != nullptr ? &sibling->subject : nullptr})),
      peer(add({.sibling = sibling != nullptr ? &sibling->peer : nullptr})) {
  set_patience(10);
  flush(subject, peer);
  flush(peer, subject);
}

void Conversation::transfer(Way way, Slice memory) {
  const Slice other = peer_buffer_.slice(0, memory.size);
  const RemoteSlice remote = peer_buffer_.remote();
  const bool goes_out = way == Way::send || way == Way::write;
  const uint64_t seed = next_seed++;
  fill_pattern(goes_out ? memory : other, seed);
  // The pages are present, as they usually are. A stale registration is then harder to tell from a good one.
  if (!goes_out && !leaves_untouched) std::memset(memory.data, 0, memory.size);

  const auto post_message = [&](rdm_test::Node& node, rdm_test::Node& to, Slice slice, void* context,
                                bool sends) {
    node.post([&] {
      return sends ? fi_send(node.ep(), slice.data, slice.size, slice.desc, node.address_of(to), context)
                   : fi_recv(node.ep(), slice.data, slice.size, slice.desc, FI_ADDR_UNSPEC, context);
    });
  };
  if (way == Way::send || way == Way::receive) {
    post_message(subject, peer, memory, &subject_context_, goes_out);
    post_message(peer, subject, other, &peer_context_, !goes_out);
    succeed(peer_context_);
  } else {
    const auto post_rma = [&](auto call) {
      return call(subject.ep(), memory.data, memory.size, nullptr, subject.address_of(peer), remote.address,
                  remote.key, &subject_context_);
    };
    subject.post([&] { return goes_out ? post_rma(fi_write) : post_rma(fi_read); });
  }
  succeed(subject_context_);
  check_pattern(goes_out ? other : memory, seed, name_of(way));
}

void Conversation::transfer_until_cached(Way way, Slice memory, PageSize pages) {
  transfer(way, memory);
  const uint64_t hits = status().cache_hits;
  for (const Deadline deadline; is_cached(pages) && status().cache_hits == hits;) {
    require(!deadline.expired(), "a buffer that is used again and again is never cached");
    transfer(way, memory);
  }
}

fi_forkverbs_status Conversation::status() const {
  fi_forkverbs_ops* ops = nullptr;
  check(
      fi_open_ops(&subject.domain().get()->fid, FI_FORKVERBS_OPS, 0, reinterpret_cast<void**>(&ops), nullptr),
      "fi_open_ops");
  fi_forkverbs_status now{.size = sizeof now};
  check(ops->query(&now), "query");
  return now;
}

Place::Place(PageSize pages) {
  for (const Deadline deadline; body_ == nullptr || !try_to_map(body_ - page, page + size);) {
    require(!deadline.expired(), "no address is free for a buffer");
    body_ = next_lonely_address();
  }
  if (pages == PageSize::huge) map_over(body(), MAP_PRIVATE | MAP_HUGETLB);
}

Place::~Place() {
  munmap(body_ - page, page + size);
}

bool Place::try_to_map_anew() const {
  return try_to_map(body_, size);
}

bool Place::try_to_grow_back() const {
  return mremap(body_ - page, page, page + size, 0) != MAP_FAILED;
}

void map_over(Slice pages, int flags, int fd, size_t offset) {
  flags |= MAP_FIXED | (fd < 0 ? MAP_ANONYMOUS : 0);
  if (mmap(pages.data, pages.size, read_write, flags, fd, static_cast<off_t>(offset)) == MAP_FAILED)
    fail("mmap", errno);
}

void attach_segment_over(Slice pages) {
  const auto segment = static_cast<int>(check_errno(shmget(IPC_PRIVATE, pages.size, 0600), "shmget"));
  const bool is_attached = shmat(segment, pages.data, SHM_REMAP) == pages.data;
  shmctl(segment, IPC_RMID, nullptr);
  require(is_attached, "shmat failed");
}

bool try_to_guard_and_unguard(Slice pages) {
  // Old headers lack these.
  constexpr int guard_install = 102;
  constexpr int guard_remove = 103;
  const bool is_installed = madvise(pages.data, pages.size, guard_install) == 0;
  // A refusal can come after some of several mappings have been guarded.
  return madvise(pages.data, pages.size, guard_remove) == 0 && is_installed;
}

SharedFile::SharedFile()
    : fd_(static_cast<int>(check_errno(open("/dev/shm", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600), "/dev/shm"))) {
  truncate();
}

SharedFile::~SharedFile() {
  close(fd_);
}

void SharedFile::truncate() const {
  for (const size_t length : {size_t{0}, Place::size})
    check_errno(ftruncate(fd_, static_cast<off_t>(length)), "ftruncate");
}

void SharedFile::punch_hole() const {
  check_errno(fallocate(fd_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, Place::size), "fallocate");
}

void recycle(Conversation& conversation, Way way, size_t size, bool (Place::*refill)() const, Report report,
             PageSize pages) {
  const Place place{pages};
  conversation.transfer_until_cached(way, place.first(size), pages);

  std::atomic<bool> has_returned = false;
  // It is joined after the stall has ended.
  std::jthread unmapper;
  const Stall monitor{Call::unmap_event};
  unmapper = std::jthread{[&] {
    munmap(place.body().data, Place::size);
    has_returned = true;
  }};
  if (is_cached(pages)) monitor.await_thread();
  for (Deadline deadline; !(place.*refill)();) deadline.pause("the address to be free");

  const BeforeUserfaultRequest lookup{[&] {
    if (report != Report::during_the_lookup) return;
    monitor.release();
    while (!has_returned) std::this_thread::yield();
  }};
  conversation.transfer(way, place.first(size));
}

}  // namespace buffer_test
