// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <gtest/gtest.h>
#include <rdma/fi_ext_forkverbs.h>

#include <array>

#include "fabtests/common/deadline.hpp"
#include "test/device/rdm_node.hpp"

// Tests of transfers from and into memory that the program has not registered.
namespace buffer_test {

using namespace fabtests;

inline constexpr size_t kibibyte = 1024;
inline constexpr size_t mebibyte = kibibyte * kibibyte;
inline constexpr size_t page = 4 * kibibyte;
// Too long to be sent eagerly. What cannot be cached is copied at the first size, and registered at the
// second.
inline constexpr size_t copied_size = 68 * kibibyte;
inline constexpr size_t pinned_size = 260 * kibibyte;

// What is done with the memory under test. The last two are RMA.
enum class Way : uint8_t { send, receive, write, read };
inline constexpr std::array way_names{"send", "receive", "write", "read"};
inline const char* name_of(Way way) {
  return way_names.at(static_cast<size_t>(way));
}

// Whether the provider should reuse registrations of private anonymous memory on this kernel.
bool kernel_allows_caching();
// The same for private hugetlb pages.
bool kernel_allows_caching_huge_pages();

enum class PageSize : uint8_t { base, huge };
inline bool is_cached(PageSize pages) {
  return pages == PageSize::huge ? kernel_allows_caching_huge_pages() : kernel_allows_caching();
}

// An endpoint under test, and a connected peer whose own buffer is registered.
class Conversation : public rdm_test::Network {
 public:
  static constexpr size_t max_size = mebibyte;

  // With a sibling, it shares that one's domains.
  explicit Conversation(Conversation* sibling = nullptr);

  // Moves fresh bytes out of the memory or into it, and throws unless they arrive.
  void transfer(Way way, Slice memory);
  // Repeats that until the cache has had a hit, where it should have one. Other threads must be idle.
  void transfer_until_cached(Way way, Slice memory, PageSize pages = PageSize::base);
  fi_forkverbs_status status() const;

  rdm_test::Node& subject;
  rdm_test::Node& peer;
  // Whether memory is received into as it is, with no write to it first.
  bool leaves_untouched = false;

 private:
  Buffer peer_buffer_{peer.domain(), max_size, any_access};
  rdm_test::Transfer& subject_context_ = subject.blank(0);
  rdm_test::Transfer& peer_context_ = peer.blank(0);
};

// Private anonymous memory at addresses that the kernel gives to nobody else, even while they are unmapped.
// It has a body, which tests replace, and one page before that, which they leave alone.
class Place {
 public:
  // That of a huge page, to which the body is aligned too.
  static constexpr size_t size = 2 * mebibyte;

  explicit Place(PageSize pages = PageSize::base);
  Place(const Place&) = delete;
  Place& operator=(const Place&) = delete;
  ~Place();

  Slice body() const { return {body_, size}; }
  Slice first(size_t length) const { return {body_, length}; }
  Slice leading_page() const { return {body_ - page, page}; }

  // Each fills the place of a body that was unmapped, and is false while that is still there.
  bool try_to_map_anew() const;
  // The leading page's mapping grows in place, which no userfaultfd reports.
  bool try_to_grow_back() const;

 private:
  char* body_ = nullptr;
};

// These replace whatever is mapped there.
void map_over(Slice pages, int flags, int fd = -1, size_t offset = 0);
void attach_segment_over(Slice pages);

// Drops the pages with MADV_GUARD_INSTALL, which raises no event. False before Linux 6.13, and on huge pages.
bool try_to_guard_and_unguard(Slice pages);

// A file in /dev/shm, as long as the body of a Place.
class SharedFile {
 public:
  SharedFile();
  SharedFile(const SharedFile&) = delete;
  SharedFile& operator=(const SharedFile&) = delete;
  ~SharedFile();

  int fd() const { return fd_; }
  // These take the file's pages away, and leave its length as it was.
  void truncate() const;
  void punch_hole() const;

 private:
  int fd_;
};

// When the provider learns of an munmap, if a transfer is posted on new memory at the same address.
enum class Report : uint8_t { after_the_transfer, during_the_lookup };

// Caches some memory, and has another thread unmap it. Before that call returns, this thread gets the address
// back through `refill`, and makes a checked transfer there.
void recycle(Conversation& conversation, Way way, size_t size, bool (Place::*refill)() const, Report report,
             PageSize pages = PageSize::base);

using Case = std::tuple<Way, size_t>;

// A test that is run for each way and size that it is instantiated with.
class BufferTest : public testing::TestWithParam<Case> {
 protected:
  void transfer() { conversation.transfer(way, place.first(size)); }
  void transfer_until_cached() { conversation.transfer_until_cached(way, place.first(size)); }

  const Way way = std::get<Way>(GetParam());
  const size_t size = std::get<size_t>(GetParam());
  Conversation conversation;
  Place place;
};

inline auto messages_of_both_sizes() {
  return testing::Combine(testing::Values(Way::send, Way::receive),
                          testing::Values(copied_size, pinned_size));
}

inline std::string name_of_case(const testing::TestParamInfo<Case>& each) {
  return name_of(std::get<Way>(each.param)) + std::to_string(std::get<size_t>(each.param) / kibibyte);
}

}  // namespace buffer_test
