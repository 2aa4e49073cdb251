// SPDX-License-Identifier: BSD-2-Clause
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>

#include "fabtests/benchmarks/session.hpp"
#include "fabtests/benchmarks/tracer.hpp"

namespace fabtests::bench {
namespace {

constexpr Setup setup{.caps = FI_MSG};

// An endpoint with all that it needs to send one small message.
struct Station {
  explicit Station(const Options& options) : domain(find_provider(options, setup)) {}

  // Long naps keep idle polls to a few.
  void send(fi_addr_t to) {
    constexpr useconds_t nap = 20'000;
    Operation operation;
    endpoint.post_send(operation, buffer.slice(), to);
    for (Deadline deadline; !operation.done; endpoint.progress()) {
      require(!deadline.expired(), "a first message did not leave");
      usleep(nap);
    }
    endpoint.complete(operation, "a first message");
  }

  // Leaves it connected, with its pools in use.
  void send_to_itself() {
    endpoint.set_peer(domain.insert(endpoint.name()));
    exchange(endpoint, endpoint, small_size, 0);
  }

  Domain domain;
  Buffer buffer{domain, small_size};
  Endpoint endpoint{domain};
};

// Whether an x86-64 instruction only sets up its function's frame: endbr64, a push, a subtraction from the
// stack pointer, or a move from a register to another or to the stack. On other processors all count.
bool sets_up_frame([[maybe_unused]] uintptr_t address) {
#ifdef __x86_64__
  const auto* code = reinterpret_cast<const uint8_t*>(address);
  if (code[0] == 0xf3) return code[1] == 0x0f && code[2] == 0x1e;
  if ((code[0] & 0xf0) == 0x40) ++code;
  if (code[0] == 0x81 || code[0] == 0x83) return code[1] == 0xec;
  if (code[0] == 0x89) return code[1] >= 0xc0 || ((code[1] & 7) == 4 && code[2] == 0x24);
  return (code[0] & 0xf8) == 0x50;
#else
  return false;
#endif
}

std::vector<uintptr_t> path_of_read(fid_cq* cq) {
  const auto entry_point = reinterpret_cast<uintptr_t>(cq->ops->read);
  fi_cq_data_entry completion;
  StepMeter meter(true);
  meter.start();
  meter.count([&] { return fi_cq_read(cq, &completion, 1); });
  std::vector<uintptr_t> path = meter.path();
  const auto entry = std::ranges::find(path, entry_point);
  require(entry != path.end(), "the trace did not reach the provider");
  return {entry, path.end()};
}

// Counts, in a child, everything that `send` does to get a message to the parent.
void measure_in_child(Session& session, Station& parent, const std::string& figure,
                      const std::function<void()>& send) {
  Operation arrival;
  fill_pattern(parent.buffer.slice(), 1);
  const Buffer inbox(parent.domain, small_size);
  parent.endpoint.post_receive(arrival, inbox.slice());
  Child child([&](const Channel& channel) {
    session.meter().set_hurried(false);
    session.meter().start();
    session.meter().count([&] { return send(), 0; });
    channel.send(session.meter().stop(session.options().provider + "." + figure));
  });
  for (Deadline deadline; !arrival.done && !child.finished(); deadline.pause("a child's message")) {
    parent.endpoint.progress();
  }
  child.join();
  parent.endpoint.complete(arrival, "a child's message");
  check_pattern(inbox.slice(), 1, "a child's message");
  session.report(figure, child.channel().receive<double>());
}

void fork_on_request(const Options& options, const Channel& channel) {
  Station station(options);
  station.send_to_itself();
  for (channel.notify();;) {
    channel.await();
    const double start = monotonic_seconds();
    const pid_t child = fork();
    if (child == 0) _exit(0);
    const double seconds = monotonic_seconds() - start;
    check_errno(waitpid(static_cast<pid_t>(check_errno(child, "fork")), nullptr, 0), "waitpid");
    channel.send(seconds);
  }
}

}  // namespace

// Every data call begins with the same check.
void measure_fork_check(Session& session) {
  const Station station(session.options());
  const std::vector<uintptr_t> in_parent = path_of_read(station.endpoint.cq());
  Child([&](const Channel&) {
    const std::vector<uintptr_t> in_child = path_of_read(station.endpoint.cq());
    const auto parting = std::ranges::mismatch(in_parent, in_child).in1;
    const auto checking = std::count_if(in_parent.begin(), parting, std::not_fn(sets_up_frame));
    session.report("fork-check", static_cast<double>(checking));
  }).join();
}

// The cold start is a child's too, so loading libfabric and the provider is not held against it.
void measure_first_message(Session& session) {
  session.close_traffic();
  Station parent(session.options());
  parent.send_to_itself();
  const Address address = parent.endpoint.name();
  measure_in_child(session, parent, "first-message", [&] { parent.send(parent.endpoint.peer()); });
  std::optional<Station> fresh;
  measure_in_child(session, parent, "first-message.base", [&] {
    fresh.emplace(session.options());
    fill_pattern(fresh->buffer.slice(), 1);
    fresh->send(fresh->domain.insert(address));
  });
}

void time_forks(Session& session, const std::string& rival) {
  constexpr size_t forks = 21;
  struct Contender {
    explicit Contender(const Options& options)
        : provider(options.provider),
          process([&](const Channel& channel) { fork_on_request(options, channel); }) {
      process.channel().await();
    }

    std::string provider;
    Child process;
    std::array<double, forks> seconds{};
  };

  Options rival_options = session.options();
  rival_options.provider = rival;
  Contender contenders[] = {Contender(session.options()), Contender(rival_options)};
  for (size_t i = 0; i < forks; ++i) {
    for (Contender& contender : contenders) {
      contender.process.channel().notify();
      contender.seconds[i] = contender.process.channel().receive<double>();
    }
  }
  for (Contender& contender : contenders) {
    std::ranges::sort(contender.seconds);
    Session::report(contender.provider, "fork", contender.seconds[forks / 2] * 1e6);
  }
}

}  // namespace fabtests::bench
