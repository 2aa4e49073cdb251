// SPDX-License-Identifier: BSD-2-Clause
#include <gtest/gtest.h>

#include <cstring>
#include <deque>
#include <random>

#include "fabtests/common/memory.hpp"
#include "transport/shm/ring.hpp"

namespace forkverbs::transport::shm {
namespace {

constexpr size_t smallest = size_t{12} << 10;

class ShmRing : public testing::Test {
 protected:
  ShmRing() {
    writer.attach(reinterpret_cast<std::byte*>(memory.data()));
    reader.attach(reinterpret_cast<std::byte*>(memory.data()));
    writer.resize(smallest);
  }

  bool write(size_t length) {
    EXPECT_TRUE(writer.has_room(length) || writer.refresh());
    if (!writer.has_room(length)) return false;
    fabtests::fill_pattern({writer.body(), length}, writer.count());
    writer.publish(RecordKind::frame, length);
    lengths.push_back(length);
    return true;
  }

  void read() {
    RecordHeader header{};
    ASSERT_EQ(reader.peek(header), !lengths.empty());
    if (lengths.empty()) return;
    ASSERT_TRUE(reader.is_in_bounds(header));
    ASSERT_EQ(header.length, lengths.front());
    ASSERT_TRUE(fabtests::has_pattern({reader.body(), header.length}, reader.count()));
    lengths.pop_front();
    reader.pop(header);
    reader.release();
  }

  size_t resident_bytes() const {
    std::vector<unsigned char> pages(ring_size / page);
    EXPECT_EQ(mincore(memory.data(), ring_size, pages.data()), 0);
    return page * std::ranges::count_if(pages, [](unsigned char each) { return (each & 1) != 0; });
  }

  const size_t page = getpagesize();
  fabtests::Mapping memory{ring_size, MAP_SHARED};
  RingWriter writer;
  RingReader reader;
  std::deque<size_t> lengths;
};

TEST_F(ShmRing, RecordsArriveWholeAndInOrderWhileTheRingIsResized) {
  std::mt19937 random{1};
  for (int step = 0; step < 100'000 && !HasFailure(); ++step) {
    const bool favours_reader = step / 500 % 2 == 0;
    if (random() % 300 == 0) {
      ASSERT_TRUE(writer.refresh());
      writer.resize(smallest << random() % 5);
    } else if (random() % 3 < (favours_reader ? 2U : 1U)) {
      read();
    } else {
      const size_t length = random() % (random() % 8 == 0 ? max_record_length + 1 : 130);
      ASSERT_TRUE(write(length) || !lengths.empty()) << "an empty ring turned down " << length;
    }
  }
  EXPECT_GT(reader.count(), 20'000U);
}

TEST_F(ShmRing, RoomForSeveralHoldsFromEveryPosition) {
  constexpr size_t length = 2000;
  ASSERT_TRUE(writer.resize(size_t{20} << 10));
  for (int step = 0; step < 2000; ++step) {
    ASSERT_TRUE(writer.refresh());
    const bool promised = writer.has_room_for_several(4 * size_t{record_size(length)} + record_size(0));
    ASSERT_TRUE(promised || !lengths.empty());
    for (int i = 0; promised && i < 5; ++i) ASSERT_TRUE(write(i < 4 ? length : 0));
    read();
  }
}

TEST_F(ShmRing, AnOldPayloadNeverPassesForAHeader) {
  // The first record wraps, and has the header of a third where the second will end.
  const RecordHeader forged{2 * 2 + 1, 8, RecordKind::frame, 0};
  std::memcpy(writer.body() + record_size(0) - sizeof forged, &forged, sizeof forged);
  writer.publish(RecordKind::frame, max_record_length);
  RecordHeader header{};
  ASSERT_TRUE(reader.peek(header));
  reader.pop(header);
  reader.release();
  ASSERT_TRUE(write(0));
  read();
  EXPECT_FALSE(reader.peek(header));
}

TEST_F(ShmRing, ShrinkingWaitsForAnEmptyRingAndFreesItsPages) {
  ASSERT_TRUE(writer.resize(ring_size));
  while (write(max_record_length)) continue;
  EXPECT_FALSE(writer.resize(smallest));
  while (!lengths.empty()) read();
  ASSERT_GT(resident_bytes(), ring_size / 2);
  ASSERT_TRUE(writer.refresh() && writer.resize(smallest));
  for (size_t length = 0; length <= max_record_length; length += 40) {
    ASSERT_TRUE(write(length));
    read();
  }
  // An emulator may ignore the advice.
  if (madvise(memory.data(), page, -1) != 0) {
    EXPECT_LE(resident_bytes(), std::max(smallest, page));
  }
}

TEST_F(ShmRing, ARingThatShrankBehindItsReaderIsNotOverrun) {
  ASSERT_TRUE(writer.resize(ring_size));
  for (int i = 0; i < 5; ++i) {
    ASSERT_TRUE(write(max_record_length));
    read();
  }
  ASSERT_TRUE(writer.refresh() && writer.resize(smallest));
  while (write(100)) ASSERT_LT(lengths.size(), smallest / 100);
  while (!lengths.empty() && !HasFailure()) read();
  EXPECT_TRUE(write(max_record_length));
}

TEST_F(ShmRing, WhatAPeerOverwritesIsSeen) {
  EXPECT_EQ(reader.inspect(), RingReader::Contents::nothing);
  ASSERT_TRUE(write(8));
  EXPECT_EQ(reader.inspect(), RingReader::Contents::record);
  std::memset(reader.body() - sizeof(RecordHeader), 0, sizeof(RecordHeader));
  EXPECT_EQ(reader.inspect(), RingReader::Contents::garbage);
  EXPECT_FALSE(reader.is_in_bounds({.length = max_record_length + 1}));
  for (const Position claim : {Position{2, 0}, Position{UINT32_MAX, 0}, Position{1, ring_size}}) {
    writer.control().consumed = std::bit_cast<uint64_t>(claim);
    EXPECT_FALSE(writer.refresh());
  }
}

TEST_F(ShmRing, AWriterThatNeverWrapsCannotLeadTheReaderOutOfTheRing) {
  const RecordHeader longest{.length = max_record_length};
  for (; reader.is_in_bounds(longest); reader.pop(longest))
    ASSERT_LE(reinterpret_cast<char*>(reader.body()) + max_record_length, memory.data() + ring_size);
  EXPECT_LE(reinterpret_cast<char*>(reader.body()) + max_record_length, memory.data() + ring_size);
}

}  // namespace
}  // namespace forkverbs::transport::shm
