// SPDX-License-Identifier: BSD-2-Clause
// Shows that a message in steady state costs a provider no allocation and no system call, and that new
// peers are still let in while traffic never stops. Usage: steady_state [-p PROVIDER] [-s ADDRESS]
// [PATTERN...]

#include <dlfcn.h>
#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "fabtests/benchmarks/session.hpp"
#include "fabtests/benchmarks/spy.hpp"
#include "fabtests/benchmarks/stopped_clock.hpp"
#include "fabtests/benchmarks/tracer.hpp"

namespace {

std::atomic<uint64_t> allocations;

template <auto function, class... Args>
auto allocate(const char* name, Args... args) {
  static constinit std::atomic<void*> next{nullptr};
  if (next == nullptr) next = dlsym(RTLD_NEXT, name);
  ++allocations;
  return reinterpret_cast<decltype(function)>(next.load())(args...);
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {
void* malloc(size_t size) noexcept {
  return allocate<malloc>("malloc", size);
}
void* calloc(size_t count, size_t size) noexcept {
  return allocate<calloc>("calloc", count, size);
}
void* realloc(void* old, size_t size) noexcept {
  return allocate<realloc>("realloc", old, size);
}
void* aligned_alloc(size_t alignment, size_t size) noexcept {
  return allocate<aligned_alloc>("aligned_alloc", alignment, size);
}
void* memalign(size_t alignment, size_t size) noexcept {
  return allocate<memalign>("memalign", alignment, size);
}
int posix_memalign(void** block, size_t alignment, size_t size) noexcept {
  return allocate<posix_memalign>("posix_memalign", block, alignment, size);
}
}
#pragma GCC visibility pop

namespace fabtests::bench {
namespace {

void expect_none(uint64_t count, const std::string& what) {
  if (count != 0) fail(std::to_string(count) + " " + what);
}

void meters_see_what_they_should(Session& session) {
  auto& meter = static_cast<SystemCallMeter&>(session.meter());
  const uint64_t before = allocations;
  meter.set_hurried(false);
  meter.start();
  meter.count([] { return getppid() + write(-1, "", 0); });
  getppid();
  require(meter.stop("") == 1 && meter.take_writes() == 1, "the tracer miscounts system calls");
  // This allocates inside another library, as a provider would.
  const Info info(fi_allocinfo());
  require(allocations != before, "allocations are not seen");
}

// Soft-RoCE's doorbell is a write, and is allowed. With the clock stopped, the rate-limited check for
// connection events is never due.
void is_quiet(Session& session, const Pattern& pattern) {
  auto& meter = static_cast<SystemCallMeter&>(session.meter());
  meter.set_hurried(true);
  Traffic& traffic = session.traffic(pattern.setup);
  // Enough small messages for credits to return and for receives to be posted again.
  const size_t rounds = pattern.size > 4096 ? 2 : std::max<size_t>(4, 64 / pattern.count);
  const auto run = [&] {
    for (size_t i = 0; i < rounds; ++i) pattern.round(traffic, pattern.count, pattern.size);
  };
  run();
  const StoppedClock clock;
  // Each side gets to see the new time, and to make its last check.
  for (int i = 0; i < 64; ++i) {
    for (const Side side : {client, server}) traffic.visit(side);
  }
  run();

  meter.set_hurried(false);
  const VerbsSpy spy;
  meter.start();
  const uint64_t before = allocations;
  run();
  const uint64_t allocated = allocations - before;
  const auto system_calls = static_cast<uint64_t>(meter.stop(""));
  const uint64_t writes = meter.take_writes();
  expect_none(allocated, "allocations");
  expect_none(system_calls, "system calls, the last of them number " + std::to_string(meter.last_call()));
  expect_none(writes - std::min(writes, VerbsSpy::calls().send_posts),
              "writes beyond the driver's doorbells");
}

// The server is polled only when a message is waiting for it, so it never idles.
void lets_a_peer_in(const Options& options) {
  Meter nothing;
  FabricTransport transport(nothing, options, {});
  Traffic traffic(transport);
  traffic.exchange(1, small_size);

  Endpoint newcomer(transport.domain());
  const Buffer greeting(transport.domain(), small_size);
  Operation sent;
  newcomer.post_send(sent, greeting.slice(), transport.endpoint(client).peer);
  for (const Deadline deadline; !sent.done; newcomer.progress()) {
    require(!deadline.expired(), "a busy endpoint did not answer a request to connect");
    traffic.receive(server, traffic.slot(server, 0, small_size));
    traffic.send(client, traffic.slot(client, 0, small_size));
    traffic.await(client);
    traffic.await(server);
  }
  newcomer.complete(sent, "a new peer's message");
}

std::unique_ptr<Transport> open_fabric_transport(Meter& meter, const Options& options, const Setup& setup) {
  return std::make_unique<FabricTransport>(meter, options, setup);
}

int run(int argc, char** argv) {
  Options options;
  options.provider = "forkverbs";
  for (int letter = 0; (letter = getopt(argc, argv, Options::letters)) != -1;) {
    if (!options.parse(letter, optarg)) return 2;
  }
  int passed = 0;
  int failed = 0;
  const auto test = [&](const std::string& name, auto body) {
    try {
      body();
      ++passed;
      std::printf("ok: %s\n", name.c_str());
    } catch (const Failure& failure) {
      ++failed;
      std::printf("FAILED: %s: %s\n", name.c_str(), failure.what());
    }
    std::fflush(stdout);
  };

  test("a busy endpoint lets a peer in", [&] { lets_a_peer_in(options); });
  Session session(options, std::make_unique<SystemCallMeter>(), open_fabric_transport);
  test("the meters see what they should", [&] { meters_see_what_they_should(session); });
  for (int i = optind; i < argc; ++i) {
    test(std::string(argv[i]) + " is quiet", [&] { is_quiet(session, find_pattern(argv[i])); });
  }
  std::printf("%d passed, %d failed, 0 skipped\n", passed, failed);
  return failed == 0 ? 0 : 1;
}

}  // namespace
}  // namespace fabtests::bench

int main(int argc, char** argv) {
  try {
    return fabtests::bench::run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", argv[0], error.what());
    return 1;
  }
}
