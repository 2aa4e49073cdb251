// SPDX-License-Identifier: BSD-2-Clause
// Whatever any thread or process has done to memory, a transfer uses the pages that are mapped when it is
// posted. FORKVERBS_TEST_SEED chooses the calls, and FORKVERBS_TEST_ROUNDS how many there are.
#include <gtest/gtest.h>
#include <sched.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include <future>
#include <numeric>
#include <random>
#include <thread>

#include "fabtests/common/process.hpp"
#include "test/device/buffer_fixture.hpp"
#include "test/device/buffer_stalls.hpp"

namespace buffer_test {
namespace {

using Random = std::mt19937_64;

size_t below(Random& random, size_t limit) {
  return random() % limit;
}

// The pages on which this kernel's cache can go wrong.
PageSize cached_pages() {
  return kernel_allows_caching() || !kernel_allows_caching_huge_pages() ? PageSize::base : PageSize::huge;
}

// Deals every number below its size once, in random order, and then starts again. So a short run misses none.
class Deck {
 public:
  explicit Deck(size_t size) : size_(size) {}

  size_t draw(Random& random) {
    if (left_.empty()) {
      left_.resize(size_);
      std::iota(left_.begin(), left_.end(), 0);
    }
    std::swap(left_[below(random, left_.size())], left_.back());
    const size_t card = left_.back();
    left_.pop_back();
    return card;
  }

 private:
  size_t size_;
  std::vector<size_t> left_;
};

enum class Backing : uint8_t { anonymous, shared_anonymous, shared_file, private_file, segment, huge_page };
constexpr std::array backing_names{"anonymous memory", "shared anonymous memory", "a shared file",
                                   "a private file",   "a System V segment",      "a huge page"};

// What the second process does to the file that it shares.
enum class Order : uint8_t { truncate, punch_hole, remove };

void obey(const SharedFile& file, const Channel& channel) {
  const Place view;
  map_over(view.body(), MAP_SHARED, file.fd());
  for (constexpr double for_good = 1e6;; channel.notify()) {
    switch (channel.receive<Order>(Deadline{for_good})) {
      case Order::truncate: file.truncate(); break;
      case Order::punch_hole: file.punch_hole(); break;
      case Order::remove: check_errno(madvise(view.body().data, Place::size, MADV_REMOVE), "MADV_REMOVE");
    }
  }
}

// One thread's share of the test. Between any two of its calls, the whole body of its place is writable.
class Worker {
 public:
  Worker(uint64_t seed, Conversation* sibling) : conversation(sibling), random_(seed) {}

  // Uses a buffer, changes the memory under it once or twice, and uses it again.
  void step();
  const std::string& history() const { return history_; }

  Conversation conversation;

 private:
  struct Change {
    const char* name;
    void (*apply)(Worker&);
    // The memory on which it is most likely to go unnoticed.
    Backing telling = Backing::anonymous;
  };
  static const std::vector<Change> changes;

  void note(const std::string& what) { history_ += "\n  " + what; }
  Backing any_backing() { return static_cast<Backing>(below(random_, backing_names.size())); }
  Slice body() const { return place_->body(); }
  Slice some_pages();
  void map(Slice pages, Backing backing);
  void start_afresh(Backing backing);
  void transfer();
  void apply(const Change& change);

  void unmap(Slice pages) { check_errno(munmap(pages.data, pages.size), "munmap"); }
  void grow_back();
  void move_away(int flags);
  void move_over();
  void move_several_mappings_over();
  void advise(int advice);
  void discard_through_pidfd();
  void guard_and_unguard();
  void protect(int protection);
  void attach_and_detach();
  void order(Order order);
  void fork();

  Random random_;
  Deck deck_{changes.size()};
  SharedFile file_;
  Child second_process_{[this](const Channel& channel) { obey(file_, channel); }};
  std::optional<Place> place_;
  bool is_huge_ = false;
  Slice buffer_;
  // It shares the pages until the step is over.
  std::optional<Child> child_;
  std::string history_;
};

// Old headers lack MADV_DONTNEED_LOCKED and MADV_COLLAPSE.
constexpr int discard_locked = 24;
constexpr int collapse = 25;

const std::vector<Worker::Change> Worker::changes{
    {"map over", [](Worker& self) { self.map(self.some_pages(), Backing::anonymous); }},
    {"map anything over", [](Worker& self) { self.map(self.some_pages(), self.any_backing()); }},
    {"unmap and map",
     [](Worker& self) {
       const Slice pages = self.some_pages();
       self.unmap(pages);
       self.map(pages, Backing::anonymous);
     }},
    {"unmap and grow back",
     [](Worker& self) {
       self.unmap(self.body());
       self.grow_back();
     }},
    {"move away", [](Worker& self) { self.move_away(0); }},
    {"move the pages away", [](Worker& self) { self.move_away(MREMAP_DONTUNMAP); }},
    {"move another buffer over", [](Worker& self) { self.move_over(); }},
    {"move several mappings over", [](Worker& self) { self.move_several_mappings_over(); }},
    {"map over a huge page", [](Worker& self) { self.map(self.body(), Backing::huge_page); },
     Backing::huge_page},
    {"move a huge page away", [](Worker& self) { self.move_away(0); }, Backing::huge_page},
    {"attach over a huge page", [](Worker& self) { self.map(self.body(), Backing::segment); },
     Backing::huge_page},
    {"MADV_GUARD_INSTALL", [](Worker& self) { self.guard_and_unguard(); }},
    {"MADV_GUARD_INSTALL on a huge page", [](Worker& self) { self.guard_and_unguard(); }, Backing::huge_page},
    {"process_madvise on a huge page", [](Worker& self) { self.discard_through_pidfd(); },
     Backing::huge_page},
    {"MADV_DONTNEED", [](Worker& self) { self.advise(MADV_DONTNEED); }},
    {"MADV_DONTNEED on a huge page", [](Worker& self) { self.advise(MADV_DONTNEED); }, Backing::huge_page},
    {"MADV_DONTNEED_LOCKED", [](Worker& self) { self.advise(discard_locked); }},
    {"MADV_REMOVE", [](Worker& self) { self.advise(MADV_REMOVE); }, Backing::shared_anonymous},
    {"MADV_FREE and MADV_PAGEOUT",
     [](Worker& self) {
       self.advise(MADV_FREE);
       self.advise(MADV_PAGEOUT);
     }},
    {"MADV_COLLAPSE", [](Worker& self) { self.advise(collapse); }},
    {"make read-only", [](Worker& self) { self.protect(PROT_READ); }},
    {"make inaccessible", [](Worker& self) { self.protect(PROT_NONE); }},
    {"attach", [](Worker& self) { self.map(self.some_pages(), Backing::segment); }},
    {"attach, detach and map",
     [](Worker& self) {
       self.attach_and_detach();
       self.map(self.body(), Backing::anonymous);
     }},
    {"truncate", [](Worker& self) { self.file_.truncate(); }, Backing::private_file},
    {"another process truncates", [](Worker& self) { self.order(Order::truncate); }, Backing::shared_file},
    {"another process punches", [](Worker& self) { self.order(Order::punch_hole); }, Backing::shared_file},
    {"another process removes", [](Worker& self) { self.order(Order::remove); }, Backing::shared_file},
    {"fork", [](Worker& self) { self.fork(); }},
};

// They include a page of the buffer, though seldom its first.
Slice Worker::some_pages() {
  if (is_huge_ || below(random_, 3) == 0) return body();
  const size_t offset = static_cast<char*>(buffer_.data) - static_cast<char*>(body().data);
  const size_t inside = (offset + below(random_, buffer_.size)) / page;
  const size_t first = inside - below(random_, std::min<size_t>(inside, 8) + 1);
  const size_t count = inside - first + 1 + below(random_, 32);
  note("pages " + std::to_string(first) + " to " + std::to_string(first + count - 1));
  return body().part(first * page, count * page);
}

void Worker::map(Slice pages, Backing backing) {
  note(std::string("now ") + backing_names.at(static_cast<size_t>(backing)));
  const size_t offset = static_cast<char*>(pages.data) - static_cast<char*>(body().data);
  is_huge_ = backing == Backing::huge_page;
  switch (backing) {
    case Backing::anonymous: return map_over(pages, MAP_PRIVATE);
    case Backing::shared_anonymous: return map_over(pages, MAP_SHARED);
    case Backing::shared_file: return map_over(pages, MAP_SHARED, file_.fd(), offset);
    case Backing::private_file: return map_over(pages, MAP_PRIVATE, file_.fd(), offset);
    case Backing::segment: return attach_segment_over(pages);
    case Backing::huge_page: return map_over(body(), MAP_PRIVATE | MAP_HUGETLB);
  }
}

void Worker::start_afresh(Backing backing) {
  history_.clear();
  place_.emplace();
  is_huge_ = false;
  if (backing != Backing::anonymous) map(body(), backing);
  const size_t size = below(random_, 6) == 0 ? pinned_size : copied_size;
  const size_t offset = below(random_, 16 * page);
  note("a buffer of " + std::to_string(size) + " bytes at " + std::to_string(offset));
  buffer_ = body().part(offset, size);
}

void Worker::transfer() {
  const auto way = static_cast<Way>(below(random_, way_names.size()));
  note(name_of(way));
  conversation.transfer(way, buffer_);
}

void Worker::grow_back() {
  is_huge_ = false;
  require(place_->try_to_grow_back(), "a mapping cannot grow in place");
}

// The kernel refuses to move some kinds of mapping, and before 6.17 several at once. Since then, it may have
// moved some of them by the time that it refuses.
void Worker::move_away(int flags) {
  const Place elsewhere;
  const Slice pages = some_pages();
  if (mremap(pages.data, pages.size, pages.size, MREMAP_MAYMOVE | MREMAP_FIXED | flags,
             elsewhere.body().data) == MAP_FAILED) {
    note("refused");
    if (msync(pages.data, pages.size, MS_ASYNC) != 0) map(pages, Backing::anonymous);
  } else if (flags == 0) {
    map(pages, Backing::anonymous);
  }
}

void Worker::move_over() {
  const Place other;
  const Slice pages = some_pages();
  conversation.transfer(Way::write, other.first(copied_size));
  // It grows as it moves.
  void* moved = mremap(other.body().data, page, pages.size, MREMAP_MAYMOVE | MREMAP_FIXED, pages.data);
  require(moved == pages.data, "a mapping cannot move");
  is_huge_ = false;
}

// Before 6.17 the kernel refuses, and some versions have unmapped the destination by then.
void Worker::move_several_mappings_over() {
  const Place other;
  map_over(other.body().part(page, page), MAP_SHARED);
  if (mremap(other.body().data, Place::size, Place::size, MREMAP_MAYMOVE | MREMAP_FIXED, body().data) ==
      MAP_FAILED) {
    note("refused");
    map(body(), Backing::anonymous);
  }
  is_huge_ = false;
}

// Not all advice suits every kernel and every kind of memory.
void Worker::advise(int advice) {
  const Slice pages = advice == collapse ? body() : some_pages();
  if (madvise(pages.data, pages.size, advice) != 0) note("refused");
}

// Since 6.13, a process may give itself any advice in this way.
void Worker::discard_through_pidfd() {
  const Channel self{static_cast<int>(check_errno(syscall(SYS_pidfd_open, getpid(), 0), "pidfd_open"))};
  const Slice pages = some_pages();
  const iovec range{pages.data, pages.size};
  if (syscall(SYS_process_madvise, self.fd(), &range, 1, MADV_DONTNEED, 0) < 0) note("refused");
}

void Worker::guard_and_unguard() {
  if (!try_to_guard_and_unguard(some_pages())) note("refused");
}

void Worker::protect(int protection) {
  const Slice pages = some_pages();
  for (const int each : {protection, PROT_READ | PROT_WRITE})
    check_errno(mprotect(pages.data, pages.size, each), "mprotect");
}

void Worker::attach_and_detach() {
  attach_segment_over(body());
  check_errno(shmdt(body().data), "shmdt");
}

void Worker::order(Order order) {
  second_process_.channel().send(order);
  second_process_.channel().await();
}

void Worker::fork() {
  const uint64_t seed = random_();
  fill_pattern(buffer_, seed);
  child_.emplace([&](const Channel& channel) {
    channel.send(has_pattern(buffer_, seed));
    channel.await();
  });
  require(child_->channel().receive<bool>(), "a child sees wrong bytes");
}

void Worker::apply(const Change& change) {
  const bool in_another_thread = below(random_, 3) == 0;
  note(std::string(change.name) + (in_another_thread ? ", in another thread" : ""));
  std::async(in_another_thread ? std::launch::async : std::launch::deferred, change.apply, std::ref(*this))
      .get();
}

void Worker::step() {
  const Change& change = changes[deck_.draw(random_)];
  const size_t choice = below(random_, 8);
  // Now and then it goes on with memory that has a past.
  // Where only huge pages are cached, they take half of the turns of ordinary ones.
  const bool prefers_huge =
      cached_pages() == PageSize::huge && change.telling == Backing::anonymous && choice % 2 == 0;
  const Backing telling = prefers_huge ? Backing::huge_page : change.telling;
  if (choice != 0 || !place_) start_afresh(choice == 1 ? any_backing() : telling);
  transfer();
  transfer();
  apply(change);
  if (below(random_, 4) == 0) apply(changes[below(random_, changes.size())]);
  transfer();
  child_.reset();
}

void run_at_priority(int level) {
  const sched_param priority{level};
  EXPECT_EQ(sched_setscheduler(0, SCHED_FIFO, &priority), 0) << "this test needs root";
}

void run_only_on(int processor) {
  cpu_set_t set{};
  CPU_SET(processor, &set);
  check_errno(sched_setaffinity(0, sizeof set, &set), "this test needs two processors");
}

// The kernel reports MADV_DONTNEED before it drops the pages. In between, the thread that called it is kept
// off its processor by a real-time thread, and the memory is registered.
void register_during_a_discard(Conversation& conversation, Way way) {
  const Place place{cached_pages()};
  const Slice buffer = place.first(copied_size);
  conversation.transfer_until_cached(way, buffer, cached_pages());
  if (!is_cached(cached_pages())) return;

  std::atomic<bool> is_hogging = false;
  std::future<void> discarder;
  const Stall monitor{Call::unmap_event};
  discarder = std::async(std::launch::async, [&] {
    run_only_on(0);
    run_at_priority(1);
    check_errno(madvise(buffer.data, Place::size, MADV_DONTNEED), "MADV_DONTNEED");
  });
  monitor.await_thread();
  std::async(std::launch::async, [&] {
    run_only_on(1);
    const std::jthread hog{[&](const std::stop_token& stop) {
      run_at_priority(2);
      run_only_on(0);
      is_hogging = true;
      for (const Deadline moment{3}; !stop.stop_requested() && !moment.expired();) continue;
    }};
    Deadline deadline;
    while (!is_hogging) deadline.pause("the real-time thread");
    const uint64_t rounds = monitor_rounds();
    monitor.release();
    while (monitor_rounds() == rounds) deadline.pause("the event to be read");
    // Longer than the provider waits for a discard to end.
    std::this_thread::sleep_for(std::chrono::milliseconds{1100});
    Region{conversation.subject.domain(), buffer.data, buffer.size}.close();
  }).get();
  discarder.get();
  conversation.transfer(way, buffer);
}

// Here the thread has resumed, and is still dropping the many pages that lie before the buffer.
void register_during_a_long_discard(Conversation& conversation, Way way) {
  if (!kernel_allows_caching()) return;
  const Mapping memory{256 * mebibyte, MAP_PRIVATE};
  madvise(memory.data(), memory.size(), MADV_NOHUGEPAGE);
  constexpr int populate_read = 22;
  check_errno(madvise(memory.data(), memory.size(), populate_read), "MADV_POPULATE_READ");
  const Slice buffer = memory.slice().part(memory.size() - copied_size, copied_size);
  conversation.transfer_until_cached(way, buffer);
  {
    const std::jthread discarder{[&] { madvise(memory.data(), memory.size(), MADV_DONTNEED); }};
    for (unsigned char is_present = 1; (is_present & 1U) != 0;) mincore(memory.data(), page, &is_present);
    Region{conversation.subject.domain(), buffer.data, buffer.size}.close();
  }
  conversation.transfer(way, buffer);
}

// While the provider's own thread is busy with a slow deregistration, events come faster than it can list
// them.
void discard_after_a_flood(Conversation& conversation, Way way) {
  const PageSize pages = cached_pages();
  const Place place{pages};
  const Place flooded{pages};
  const Slice buffer = place.first(copied_size);
  std::optional<Place> unmapped{std::in_place, pages};
  for (const Slice each : {unmapped->first(copied_size), flooded.first(copied_size), buffer})
    conversation.transfer_until_cached(way, each, pages);
  if (!is_cached(pages)) return;
  {
    const Stall unpinning{Call::deregistration};
    unmapped.reset();
    unpinning.await_thread();
    for (int i = 0; i < 1200; ++i) madvise(flooded.body().data, Place::size, MADV_DONTNEED);
    madvise(buffer.data, Place::size, MADV_DONTNEED);
    conversation.transfer(way, buffer);
  }
  // The cache must recover, or the steps that follow would prove nothing.
  conversation.transfer_until_cached(way, buffer, pages);
}

// These stall the provider's threads, so they run while the workers rest.
struct Race {
  const char* name;
  void (*run)(Conversation&, Way);
};

template <auto refill, Report report>
void recycle_with(Conversation& conversation, Way way) {
  recycle(conversation, way, copied_size, refill, report, cached_pages());
}

constexpr std::array<Race, 7> races{{
    {"map before an unmap is reported", recycle_with<&Place::try_to_map_anew, Report::after_the_transfer>},
    {"grow before an unmap is reported", recycle_with<&Place::try_to_grow_back, Report::after_the_transfer>},
    {"map as an unmap is reported", recycle_with<&Place::try_to_map_anew, Report::during_the_lookup>},
    {"grow as an unmap is reported", recycle_with<&Place::try_to_grow_back, Report::during_the_lookup>},
    {"register during a discard", register_during_a_discard},
    {"register during a long discard", register_during_a_long_discard},
    {"discard after a flood of events", discard_after_a_flood},
}};

uint64_t setting(const char* name, uint64_t otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoull(text) : otherwise;
}

TEST(BufferProperty, ATransferUsesThePagesThatAreMapped) {
  constexpr size_t steps_per_round = 8;
  const uint64_t seed = setting("FORKVERBS_TEST_SEED", 1);
  const uint64_t rounds = setting("FORKVERBS_TEST_ROUNDS", races.size());
  Random random{seed};
  Deck race_deck{races.size()};
  // Two threads share their domains, and the third has its own.
  Worker first{random(), nullptr};
  Worker second{random(), &first.conversation};
  Worker third{random(), nullptr};
  const uint64_t earlier_hits = first.conversation.status().cache_hits;

  std::atomic<size_t> steps = 0;
  const auto attempt = [&](const std::function<void()>& step, const std::function<std::string()>& history) {
    try {
      ++steps;
      step();
    } catch (const Failure& failure) {
      ADD_FAILURE() << "seed " << seed << ", step " << steps << ": " << failure.what()
                    << ", after:" << history();
    }
  };
  const auto work = [&](Worker& worker) {
    for (size_t i = 0; i < steps_per_round && !HasFailure(); ++i)
      attempt([&] { worker.step(); }, [&] { return worker.history(); });
  };
  for (uint64_t round = 0; round < rounds; ++round) {
    {
      const std::jthread second_thread{work, std::ref(second)};
      const std::jthread third_thread{work, std::ref(third)};
      work(first);
    }
    if (HasFailure()) return;
    const Race& race = races.at(race_deck.draw(random));
    const auto way = static_cast<Way>(below(random, way_names.size()));
    attempt([&] { race.run(first.conversation, way); }, [&] { return std::string("\n  ") + race.name; });
  }

  const uint64_t hits = first.conversation.status().cache_hits - earlier_hits;
  std::cout << "seed " << seed << ": " << steps << " steps, " << hits << " cache hits\n";
  if (is_cached(cached_pages())) {
    EXPECT_GT(hits, steps / 8) << "too little was cached for this test to mean much";
  }
}

}  // namespace
}  // namespace buffer_test
