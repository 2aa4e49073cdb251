// SPDX-License-Identifier: BSD-2-Clause
// Having been transferred leaves no trace on memory, and costs the program nothing later.
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/utsname.h>

#include <cstring>
#include <fstream>
#include <thread>

#include "fabtests/common/process.hpp"
#include "fabtests/soak/footprint.hpp"
#include "test/device/buffer_fixture.hpp"

namespace buffer_test {
namespace {

using UsedBuffer = BufferTest;
INSTANTIATE_TEST_SUITE_P(, UsedBuffer, messages_of_both_sizes(), name_of_case);

// mremap refuses a range that spans several mappings, and realloc then copies.
TEST_P(UsedBuffer, LeavesItsMappingFreeToMoveAndGrow) {
  const Place elsewhere;
  conversation.transfer_until_cached(way, place.body().part(16 * page, size));
  void* moved = mremap(place.body().data, Place::size / 2, Place::size, MREMAP_MAYMOVE | MREMAP_FIXED,
                       elsewhere.body().data);
  ASSERT_EQ(moved, elsewhere.body().data) << std::strerror(errno);
  conversation.transfer(way, elsewhere.body().part(16 * page, size));
}

size_t stack_size() {
  pthread_attr_t attributes;
  check(-pthread_getattr_np(pthread_self(), &attributes), "pthread_getattr_np");
  size_t size = 0;
  pthread_attr_getstacksize(&attributes, &size);
  pthread_attr_destroy(&attributes);
  return size;
}

// The C library takes the main stack to end at the next mapping below its top.
TEST_P(UsedBuffer, LeavesTheMainStackItsSize) {
  const size_t before = stack_size();
  ASSERT_GT(before, 2 * mebibyte) << "an earlier test has split the stack, or ulimit -s is too low";
  std::array<char, pinned_size> on_stack{};
  conversation.transfer_until_cached(way, {on_stack.data(), size});
  EXPECT_EQ(stack_size(), before);
}

// Parts of a mapping that are first touched while they are split off never merge again.
TEST_P(UsedBuffer, InScatteredSlotsOfAnUntouchedPoolAddsNoMappings) {
  constexpr size_t slots = 24;
  constexpr size_t stride = 2 * pinned_size;
  const Mapping pool{slots * stride};
  madvise(pool.data(), pool.size(), MADV_NOHUGEPAGE);
  transfer_until_cached();
  conversation.leaves_untouched = true;
  const size_t before = Footprint::now().mappings;
  for (size_t slot = 0; slot < slots; ++slot)
    conversation.transfer(way, pool.slice().part(slot * stride, size));
  EXPECT_LT(Footprint::now().mappings, before + slots / 4);
}

TEST_P(UsedBuffer, IsUnpinnedOnceUnmappedThoughTheProgramMakesNoCall) {
  utsname kernel{};
  uname(&kernel);
  if (size >= size_t{256} << 10 && strverscmp(kernel.release, "5.18") < 0)
    GTEST_SKIP() << "Soft-RoCE before Linux 5.18 keeps the sources of a connection's latest reads pinned";
  std::optional<Place> other{std::in_place};
  transfer_until_cached();
  const size_t before = Footprint::now().pinned;
  conversation.transfer_until_cached(way, other->first(size));
  other.reset();
  for (Deadline deadline{3}; Footprint::now().pinned > before;) deadline.pause("the pages to be unpinned");
}

// The program's own userfaultfd, which supplies missing pages.
class OwnUserfault {
 public:
  OwnUserfault() {
    uffdio_api api{.api = UFFD_API};
    check_errno(ioctl(descriptor_.fd(), UFFDIO_API, &api), "UFFDIO_API");
  }

  void watch(Slice pages) const {
    uffdio_register request{.range = range_of(pages), .mode = UFFDIO_REGISTER_MODE_MISSING};
    check_errno(ioctl(descriptor_.fd(), UFFDIO_REGISTER, &request), "the program's UFFDIO_REGISTER");
  }

  // The kernel refuses this unless the pages are watched.
  void supply(Slice pages) const {
    uffdio_zeropage request{.range = range_of(pages)};
    check_errno(ioctl(descriptor_.fd(), UFFDIO_ZEROPAGE, &request), "the program's UFFDIO_ZEROPAGE");
  }

 private:
  static uffdio_range range_of(Slice pages) { return {reinterpret_cast<uintptr_t>(pages.data), pages.size}; }

  // A Channel serves only to close it.
  Channel descriptor_{static_cast<int>(check_errno(syscall(SYS_userfaultfd, O_CLOEXEC), "userfaultfd"))};
};

TEST_P(UsedBuffer, CanStillBeWatchedByTheProgramsOwnUserfaultfd) {
  const OwnUserfault own;
  transfer();
  transfer();
  own.watch(place.body());
  // The provider must neither have taken the watch back, nor rely on it as if it were its own.
  for (int round = 0; round < 2; ++round) {
    check_errno(madvise(place.body().data, Place::size, MADV_DONTNEED), "MADV_DONTNEED");
    own.supply(place.first(size));
    transfer();
  }
}

// What a fork did not share with the child, it copied.
size_t unshared_bytes() {
  std::ifstream totals{"/proc/self/smaps_rollup"};
  std::string word;
  while (totals >> word && word != "Private_Dirty:") continue;
  size_t kibibytes = 0;
  require(static_cast<bool>(totals >> kibibytes), "smaps_rollup has no Private_Dirty");
  return kibibytes * kibibyte;
}

size_t bytes_that_a_fork_copies() {
  const Child child{[](const Channel& channel) { channel.send(unshared_bytes()); }};
  return child.channel().receive<size_t>();
}

TEST(IdleRegistrations, CostAForkLittle) {
  constexpr size_t total = 32 * mebibyte;
  const Conversation conversation;
  const Mapping memory{total, MAP_PRIVATE | MAP_POPULATE};
  const size_t usual = bytes_that_a_fork_copies();
  for (const size_t each : {total, mebibyte}) {
    for (size_t offset = 0; offset < total; offset += each)
      Region{conversation.subject.domain(), memory.data() + offset, each}.close();
    EXPECT_LT(bytes_that_a_fork_copies(), usual + 2 * mebibyte) << "after regions of " << each << " bytes";
  }
}

TEST(IdleRegistrations, AreNotKeptWholeByASmallSend) {
  constexpr size_t total = 32 * mebibyte;
  Conversation conversation;
  const Mapping memory{total, MAP_PRIVATE | MAP_POPULATE};
  const size_t usual = bytes_that_a_fork_copies();
  Region{conversation.subject.domain(), memory.data(), total}.close();
  rdm_test::Node& sender = conversation.subject;
  rdm_test::Transfer& sent = sender.blank(0);
  const fi_addr_t to = sender.address_of(conversation.peer);
  sender.post([&] { return fi_tsend(sender.ep(), memory.data(), copied_size, nullptr, to, 7, &sent); });
  EXPECT_LT(bytes_that_a_fork_copies(), usual + total / 4);
  conversation.succeed(conversation.peer.receive({.size = copied_size, .tag = 7}));
  conversation.succeed(sent);
}

TEST(Registration, IsNoCancellationPoint) {
  const Conversation conversation;
  const Place place;
  bool has_returned = false;
  std::thread{[&] {
    pthread_cancel(pthread_self());
    Region region{conversation.subject.domain(), place.body().data, Place::size};
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, nullptr);
    has_returned = true;
  }}.join();
  EXPECT_TRUE(has_returned);
}

}  // namespace
}  // namespace buffer_test
