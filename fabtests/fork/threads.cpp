// SPDX-License-Identifier: BSD-2-Clause
// Forks while other threads are inside the provider.
#include <malloc.h>
#include <unistd.h>

#include <atomic>
#include <list>
#include <string>
#include <thread>

#include "fabtests/common/sanitizer.hpp"
#include "fabtests/fork/probes.hpp"
#include "fabtests/fork/session.hpp"

namespace fabtests::fork_suite {
namespace {

constexpr size_t kib = 1024;

// A thread that repeats one piece of work.
class Worker {
 public:
  explicit Worker(std::function<void()> work) : work_(std::move(work)), thread_([this] { run(); }) {}
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() {
    stopping_ = true;
    thread_.join();
  }

  // Throws if the work has failed, or does not come round again.
  void await_round() const {
    const long seen = rounds_;
    for (Deadline deadline = child_deadline(); rounds_ == seen; deadline.pause("a thread of the parent")) {
      if (failed_) fail("a thread of the parent: " + failure_);
    }
  }

 private:
  void run() {
    try {
      for (; !stopping_; ++rounds_) work_();
    } catch (const std::exception& error) {
      failure_ = error.what();
      failed_ = true;
    }
  }

  std::function<void()> work_;
  std::string failure_;
  std::atomic<bool> failed_{false};
  std::atomic<bool> stopping_{false};
  std::atomic<long> rounds_{0};
  std::thread thread_;
};

// The worker rests while each child runs, so that on a small machine the child gets a core.
void fork_during(const Context& context, const std::function<void()>& work,
                 const std::function<void()>& in_the_child) {
  for (int i = 0; i < (context.full ? 25 : 2); ++i) {
    auto worker = std::make_unique<Worker>(work);
    worker->await_round();
    Child child([&](const Channel&) { in_the_child(); });
    worker->await_round();
    worker.reset();
    child.join("child", child_deadline());
  }
}

void fork_during(const Context& context, Client& parent, const std::function<void()>& work) {
  fork_during(context, work, [&] { talk_as_child(context, parent.session); });
  parent.session.converse();
}

void while_registering(const Context& context) {
  Client parent(context);
  const Mapping memory(256 * kib);
  fork_during(context, parent, [&] { Region(parent.domain, memory.data(), memory.size()).close(); });
}

void while_opening(const Context& context) {
  Client parent(context);
  fork_during(context, parent,
              [&] { Domain(duplicate(parent.domain.info()), parent.domain.fabric()).close(); });
}

// fi_getinfo and fi_fabric take a lock of libfabric's own, which no provider can keep from being inherited
// held. So this child calls neither, and the threads of the other cases call neither.
void while_discovering(const Context& context) {
  Client parent(context);
  const auto talk_on_a_new_domain = [&] {
    const Domain domain(duplicate(parent.domain.info()), parent.domain.fabric());
    Session(context, domain).converse();
  };
  fork_during(
      context, [&] { Domain(context.options).close(); }, talk_on_a_new_domain);
  parent.session.converse();
}

void while_connecting(const Context& context) {
  Client parent(context);
  fork_during(context, parent, [&] { Session(context, parent.domain).round_trip(); });
}

void while_sending(const Context& context) {
  Client parent(context);
  Session busy(context, parent.domain);
  fork_during(context, parent, [&] { busy.converse(); });
}

// The provider takes no lock here, and a fork must wait for the call all the same.
void while_polling_unlocked(const Context& context) {
  Context unlocked = context;
  unlocked.options.threading = FI_THREAD_DOMAIN;
  Client parent(unlocked);
  const auto poll = [&] {
    for (int i = 0; i < 1000; ++i) parent.session.endpoint().progress();
  };
  fork_during(unlocked, parent, poll);
}

void while_blocked(const Context& context) {
  Client parent(context, {.wait = FI_WAIT_UNSPEC});
  const Fid<fid_eq> eq = open_eq(parent.domain.fabric());
  fid_cq* cq = parent.session.endpoint().cq();
  constexpr int timeout_ms = 100;
  {
    const Worker on_eq([&] {
      uint32_t type = 0;
      fi_eq_cm_entry entry{};
      const ssize_t result = fi_eq_sread(eq.get(), &type, &entry, sizeof entry, timeout_ms, 0);
      require(result == -FI_EAGAIN || result == -FI_ETIMEDOUT, "fi_eq_sread on an idle EQ did not time out");
    });
    const auto block_on_cq = [&] {
      fi_cq_tagged_entry entry{};
      const ssize_t result = fi_cq_sread(cq, &entry, 1, nullptr, timeout_ms);
      require(result == -FI_EAGAIN || result == -FI_ETIMEDOUT, "fi_cq_sread on an idle CQ did not time out");
    };
    fork_during(context, block_on_cq, [&] { talk_as_child(context, parent.session); });
    on_eq.await_round();
  }
  parent.session.converse();
}

// New memory every time: from the heap and unaligned, or mapped. Where the provider allows it, the mapped
// kind goes unregistered, so that addresses come back to a registration cache with other pages behind them.
void register_and_send(Session& session) {
  const Domain& domain = session.endpoint().domain();
  const size_t heap_size = 3000;
  std::vector<char> heap(2 * heap_size);
  const Region region(domain, heap.data(), heap.size());
  session.round_trip(region.slice(0, heap_size), region.slice(heap_size, heap_size));

  const size_t size = session.capacity();
  const Mapping memory(2 * size);
  std::unique_ptr<Region> mapped;
  if (domain.has_mr_mode(FI_MR_LOCAL))
    mapped = std::make_unique<Region>(domain, memory.data(), memory.size());
  const Slice whole = mapped ? mapped->slice() : memory.slice();
  session.round_trip(whole.part(0, size), whole.part(size, size));
}

void fork_under_traffic(const Context& context, long forks) {
  Client parent(context);
  const Buffer constant(parent.domain, 16 * kib);
  fill_pattern(constant.slice(), 1);
  std::list<Session> sessions;
  std::list<Worker> workers;
  while (workers.size() < 4) {
    Session& session = sessions.emplace_back(context, parent.domain);
    workers.emplace_back([&session] { register_and_send(session); });
  }
  for (long i = 0; i < forks; ++i) {
    in_child([&] {
      check_pattern(constant.slice(), 1, "a registered buffer");
      if (i % 2 != 0 || !context.inherit) return talk_afresh(context);
      parent.session.resume();
      parent.session.converse();
    });
    parent.session.round_trip();
  }
  for (const Worker& worker : workers) worker.await_round();
}

void check_growth(const char* what, size_t before, size_t after, size_t allowed) {
  if (after <= before + allowed) return;
  fail(std::string(what) + " grew from " + std::to_string(before) + " to " + std::to_string(after));
}

void stress(const Context& context) {
  // One arena, and a first round, so that what libc and libfabric keep for ever is there before counting.
  mallopt(M_ARENA_MAX, 1);
  fork_under_traffic(context, 1);
  const size_t descriptors = open_descriptors().size();
  const size_t pinned = pinned_bytes();
  const size_t mappings = mapping_count();
  const size_t data = proc_bytes("/proc/self/status", "VmData");

  fork_under_traffic(context, context.forks);
  check_growth("open descriptors", descriptors, open_descriptors().size(), 0);
  check_growth("pinned bytes", pinned, pinned_bytes(), 0);
  if (FABTESTS_SANITIZED) return;
  check_growth("mappings", mappings, mapping_count(), 16);
  check_growth("bytes of private memory", data, proc_bytes("/proc/self/status", "VmData"), 2048 * kib);
}

constexpr Case cases[] = {
    {"thread/registering", on_any, while_registering, "fork while another thread registers memory"},
    {"thread/opening", on_any, while_opening, "fork while another thread opens domains"},
    {"thread/discovering", on_any, while_discovering,
     "fork while another thread calls fi_getinfo and fi_fabric"},
    {"thread/connecting", on_any, while_connecting, "fork while another thread opens endpoints and connects"},
    {"thread/sending", on_any, while_sending, "fork while another thread sends"},
    {"thread/polling-unlocked", on_any, while_polling_unlocked,
     "fork while another thread polls under FI_THREAD_DOMAIN"},
    {"thread/blocked", on_any, while_blocked, "fork while threads block in fi_cq_sread and fi_eq_sread"},
    {"thread/stress", on_any | lengthy, stress,
     "many forks while four threads register and send: no hang, no wrong byte, no leak"},
};

}  // namespace

std::span<const Case> thread_cases() {
  return cases;
}

}  // namespace fabtests::fork_suite
