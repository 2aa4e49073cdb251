// SPDX-License-Identifier: BSD-2-Clause
#include <gtest/gtest.h>

#include <list>
#include <random>
#include <set>

#include "match/posted_queue.hpp"
#include "match/unexpected_queue.hpp"

namespace forkverbs::match {
namespace {

// The model is one list for each side, searched from its oldest entry by the rule of fi_tagged(3).
struct Wanted {
  uint64_t source;
  uint64_t tag;
  uint64_t ignore;

  Pattern pattern() const { return Pattern::of(source, tag, ignore); }
  bool accepts(const Label& message) const {
    return (source == any_source || source == message.source) && (tag | ignore) == (message.tag | ignore);
  }
};

struct Receive : PostedQueue::Entry {
  Wanted wanted;
};

template <class T, class Predicate>
T* first(std::list<T>& list, Predicate predicate) {
  const auto found = std::find_if(list.begin(), list.end(), predicate);
  return found != list.end() ? &*found : nullptr;
}

class Trial {
 public:
  Trial(unsigned seed, unsigned tags, unsigned masks) : random_{seed}, tags_{tags}, masks_{masks} {}

  void run() {
    // Each side in turn grows long enough for its hash to grow, and is then emptied.
    for (const unsigned posting_percent : {50, 90, 5, 5, 95, 50}) {
      for (int step = 0; step < 400 && !testing::Test::HasFailure(); ++step) {
        if (random_() % 20 == 0) disturb();
        random_() % 100 < posting_percent ? post() : arrive();
        ASSERT_EQ(posted_.size(), receives_.size());
        ASSERT_EQ(unexpected_.empty(), messages_.empty());
      }
    }
  }

 private:
  uint64_t random_source() { return random_() % 4 == 0 ? any_source : random_() % 3; }
  // Tags differ in their low bits, or only in their high ones.
  uint64_t random_tag() { return std::rotr(uint64_t{random_() % tags_}, random_() % 2 == 0 ? 0 : 8); }

  void post() {
    const unsigned mask = random_() % masks_;
    const Wanted wanted{random_source(), random_tag(),
                        mask == 3 ? ~uint64_t{0} : std::rotr(uint64_t{mask}, 2)};
    auto* message = first(messages_, [&](const auto& one) { return wanted.accepts(one.label); });
    ASSERT_EQ(unexpected_.find(wanted.pattern()), message);
    if (message == nullptr) {
      Receive& receive = receives_.emplace_back();
      receive.wanted = wanted;
      receive.pattern = wanted.pattern();
      ASSERT_TRUE(posted_.push(receive));
    } else if (const bool peeks = random_() % 8 == 0; !peeks) {
      unexpected_.remove(*message);
      messages_.remove_if([=](const auto& one) { return &one == message; });
    }
  }

  void arrive() {
    const Label label{random_source(), random_tag()};
    Receive* receive = first(receives_, [&](const Receive& one) { return one.wanted.accepts(label); });
    ASSERT_EQ(posted_.find(label), receive);
    if (receive != nullptr) return take(*receive);
    messages_.emplace_back().label = label;
    unexpected_.push(messages_.back());
  }

  void take(Receive& receive) {
    posted_.remove(receive);
    receives_.remove_if([&](const Receive& one) { return &one == &receive; });
  }

  // Cancels a receive, and changes a sender's place in the address vector.
  void disturb() {
    size_t visited = 0;
    posted_.for_each([&](PostedQueue::Entry&) { ++visited; });
    ASSERT_EQ(visited, receives_.size());
    if (visited != 0) take(*std::next(receives_.begin(), static_cast<long>(random_() % visited)));

    // An address moves only to a place that is free.
    const uint64_t before = random_source();
    const uint64_t after = random_source();
    if (std::ranges::any_of(messages_, [=](const auto& each) { return each.label.source == after; })) return;
    for (auto& message : messages_) {
      if (message.label.source == before) unexpected_.change_source(message, after);
    }
  }

  std::mt19937 random_;
  unsigned tags_;
  unsigned masks_;
  PostedQueue posted_;
  std::list<Receive> receives_;
  std::list<UnexpectedQueue::Entry> messages_;
  UnexpectedQueue unexpected_;
};

TEST(Matcher, AgreesWithTwoPlainLists) {
  unsigned seed = 0;
  for (const unsigned tags : {1, 4, 200}) {
    // The larger numbers are more than there are indexes.
    for (const unsigned masks : {1, 3, 4, 40}) {
      SCOPED_TRACE(testing::Message() << tags << " tags, " << masks << " masks");
      Trial{++seed, tags, masks}.run();
    }
  }
}

TEST(Matcher, AnIndexThatGaveWayToAnotherMaskStillKeepsOrder) {
  std::array<UnexpectedQueue::Entry, 3> entries;
  UnexpectedQueue queue;
  for (auto& entry : entries) {
    entry.label = {0, 1};
    queue.push(entry);
  }
  for (uint64_t ignore = 0; ignore < 4 * UnexpectedQueue::index_count; ++ignore) {
    for (int search = 0; search < 100; ++search) {
      ASSERT_EQ(queue.find(Pattern::of(0, 1, ignore)), entries.data());
    }
  }
  queue.remove(entries[0]);
  EXPECT_EQ(queue.find(Pattern::of(any_source, 1, 0)), &entries[1]);
}

// Or each message would walk past all the receives from rank 0, or with tag 0.
TEST(Matcher, AWildcardHasAnotherKeyThanZero) {
  EXPECT_NE(Pattern::of(any_source, 7, 0).key(), Pattern::of(0, 7, 0).key());
  EXPECT_NE(Pattern::of(1, 0, UINT32_MAX).key(), Pattern::of(1, 0, 0).key());
}

// MPI packs a counter into some bits of the tag, ignores a few others, and may name the source.
TEST(Matcher, TheLabelsOfMpiSpreadOverTheBuckets) {
  constexpr uint64_t count = 1024;
  HashIndex<UnexpectedQueue::Node> index;
  index.make_room(count, [](const auto&) { return 0; });
  const Mask mask = Pattern::of(0, 0, uint64_t{3} << 32).mask;
  for (const unsigned shift : {0, 16, 34, 44}) {
    std::set<const void*> by_tag;
    std::set<const void*> by_source;
    for (uint64_t i = 0; i < count; ++i) {
      by_tag.insert(&index.bucket(mask.key({7, i << shift})));
      by_source.insert(&index.bucket(mask.key({i, uint64_t{7} << shift})));
    }
    EXPECT_GT(by_tag.size(), count / 4) << "shift " << shift;
    EXPECT_GT(by_source.size(), count / 4) << "shift " << shift;
  }
}

}  // namespace
}  // namespace forkverbs::match
