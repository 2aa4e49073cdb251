// SPDX-License-Identifier: BSD-2-Clause
// A buffer whose pages have been replaced since its last transfer is transferred with the new ones.
#include <sys/shm.h>

#include "fabtests/common/process.hpp"
#include "test/device/buffer_fixture.hpp"

namespace buffer_test {
namespace {

using ChangedBuffer = BufferTest;
INSTANTIATE_TEST_SUITE_P(, ChangedBuffer, messages_of_both_sizes(), name_of_case);

TEST_P(ChangedBuffer, IsMappedAnewBeforeAnotherThreadsUnmapIsReported) {
  recycle(conversation, way, size, &Place::try_to_map_anew, Report::after_the_transfer);
}

// As when the heap is trimmed, and then extended.
TEST_P(ChangedBuffer, GrowsBackBeforeAnotherThreadsUnmapIsReported) {
  recycle(conversation, way, size, &Place::try_to_grow_back, Report::after_the_transfer);
}

TEST_P(ChangedBuffer, LiesInAFileThatIsRewritten) {
  const SharedFile file;
  for (const int sharing : {MAP_SHARED, MAP_PRIVATE}) {
    map_over(place.body(), sharing, file.fd());
    transfer();
    file.truncate();
    transfer();
  }
}

TEST_P(ChangedBuffer, LiesInAFileInWhichAnotherProcessPunchesAHole) {
  const SharedFile file;
  Child other{[&](const Channel& channel) {
    channel.await();
    file.punch_hole();
  }};
  map_over(place.body(), MAP_SHARED, file.fd());
  transfer();
  other.channel().notify();
  other.join();
  transfer();
}

// Before Linux 5.19, the next write then copies a pinned page.
TEST_P(ChangedBuffer, WasReadOnlyForAMoment) {
  madvise(place.body().data, Place::size, MADV_NOHUGEPAGE);
  transfer_until_cached();
  for (const int protection : {PROT_READ, PROT_READ | PROT_WRITE})
    check_errno(mprotect(place.body().data, Place::size, protection), "mprotect");
  transfer();
}

TEST_P(ChangedBuffer, WasAGuardRegionForAMoment) {
  transfer_until_cached();
  if (!try_to_guard_and_unguard(place.body())) GTEST_SKIP() << "guard regions came with Linux 6.13";
  transfer();
}

TEST_P(ChangedBuffer, HasASegmentAttachedOverIt) {
  transfer_until_cached();
  attach_segment_over(place.body());
  transfer();
}

TEST_P(ChangedBuffer, HasASegmentAttachedOverOnePage) {
  transfer_until_cached();
  attach_segment_over(place.body().part(size / 2 / page * page, page));
  transfer();
}

// None of the three calls raises an event.
TEST_P(ChangedBuffer, IsMappedAnewWhereASegmentWasAttached) {
  transfer_until_cached();
  attach_segment_over(place.body());
  check_errno(shmdt(place.body().data), "shmdt");
  ASSERT_TRUE(place.try_to_map_anew());
  transfer();
}

}  // namespace
}  // namespace buffer_test
