// SPDX-License-Identifier: BSD-2-Clause
// Forks while another thread is in a call under FI_THREAD_DOMAIN, which takes no lock.
#include <infiniband/verbs.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "test/device/process_support.hpp"

namespace process_tests {
namespace {

// How long a wrong provider is given to show itself. A right one passes whatever this is.
constexpr useconds_t opportunity = 100'000;
constexpr size_t large = memory_tests::mebibyte;

// These run inside the provider's calls to rdma-core.
std::function<void()> while_polling;
std::function<void(const void* start)> while_registering;

Options unlocked_options(fi_ep_type type) {
  Options options = options_for(type);
  options.threading = FI_THREAD_DOMAIN;
  return options;
}

void await(const std::atomic<bool>& flag, const char* what) {
  for (Deadline deadline; !flag;) deadline.pause(what);
}

std::jthread keep_polling(Endpoint& endpoint) {
  return std::jthread{[&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::yield()) endpoint.progress();
  }};
}

TEST(ThreadDomain, AForkWaitsForACallAndTheChildKeepsItsReceives) {
  in_new_process([] {
    const Domain domain{unlocked_options(FI_EP_RDM)};
    const Buffer buffer{domain, 64};
    Endpoint endpoint{domain};
    Operation receive;
    endpoint.post_receive(receive, buffer.slice());

    std::atomic<bool> has_entered = false;
    std::atomic<bool> is_forking = false;
    std::atomic<bool> has_left = false;
    while_polling = [&] {
      if (has_entered.exchange(true)) return;
      await(is_forking, "the fork");
      usleep(opportunity);
      has_left = true;
    };
    const std::jthread poller = keep_polling(endpoint);
    await(has_entered, "a poll");
    is_forking = true;
    Child([&](const Channel&) {
      require(has_left, "the fork came in the middle of a call");
      endpoint.set_peer(domain.insert(endpoint.name()));
      endpoint.send(Buffer{domain, 64}.slice());
      endpoint.complete(receive, "the inherited receive");
    }).join();
  });
}

TEST(ThreadDomain, NoCallStartsDuringAFork) {
  in_new_process([] {
    static std::atomic<bool> has_polled = false;
    static bool polled_during_fork = false;
    pthread_atfork(
        [] {
          has_polled = false;
          usleep(opportunity);
          polled_during_fork = has_polled;
        },
        nullptr, nullptr);
    const Domain domain{unlocked_options(FI_EP_MSG)};
    Pair pair{domain};
    while_polling = [] { has_polled = true; };
    const std::jthread poller = keep_polling(pair.client());
    await(has_polled, "a poll");
    Child([](const Channel&) {}).join();
    require(!polled_during_fork, "a thread polled while the fork was under way");
    await(has_polled, "a poll after the fork");
  });
}

// Holds the registration of one side's buffer until a fork is over.
void fork_during_a_registration(bool of_the_receiver) {
  const Domain domain{unlocked_options(FI_EP_RDM)};
  Pair pair{domain};
  const Mapping sent{large};
  const Mapping received{large};
  fill_pattern(sent.slice(), 1);

  std::atomic<bool> is_registering = false;
  std::atomic<bool> has_forked = false;
  while_registering = [&](const void* start) {
    if (start != (of_the_receiver ? received : sent).data()) return;
    is_registering = true;
    await(has_forked, "a fork that waits for the registration");
  };
  std::jthread transfer{[&] {
    Operation receive;
    pair.server().post_receive(receive, received.slice());
    pair.client().send(sent.slice());
    pair.server().complete(receive, "the receive");
  }};
  await(is_registering, "the registration");
  Child([&](const Channel&) {
    Pair fresh{domain};
    exchange(fresh.client(), fresh.server(), 100, 2);
  }).join();
  has_forked = true;
  transfer.join();
  check_pattern(received.slice(), 1, "the parent's message");
}

TEST(ThreadDomain, AForkDoesNotWaitForASendersRegistration) {
  in_new_process([] { fork_during_a_registration(false); });
}

TEST(ThreadDomain, AForkDoesNotWaitForAReceiversRegistration) {
  in_new_process([] { fork_during_a_registration(true); });
}

}  // namespace
}  // namespace process_tests

extern "C" [[gnu::visibility("default")]] ibv_context* ibv_open_device(ibv_device* device) {
  using namespace process_tests;
  static decltype(ibv_context_ops::poll_cq) driver_poll;
  ibv_context* context = next_definition<decltype(ibv_open_device)>("ibv_open_device")(device);
  if (context == nullptr) return nullptr;
  driver_poll = std::exchange(context->ops.poll_cq, [](ibv_cq* cq, int count, ibv_wc* completions) {
    if (while_polling) while_polling();
    return driver_poll(cq, count, completions);
  });
  return context;
}

// ibv_reg_mr becomes this call when its flags are not a constant.
extern "C" [[gnu::visibility("default")]] ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* addr, size_t length,
                                                                   uint64_t iova, unsigned access) {
  using namespace process_tests;
  if (while_registering) while_registering(addr);
  return next_definition<decltype(ibv_reg_mr_iova2)>("ibv_reg_mr_iova2")(pd, addr, length, iova, access);
}
