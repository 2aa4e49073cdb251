// SPDX-License-Identifier: BSD-2-Clause
// Each step of a provider's life runs out of each thing at each point. It must end in success or a clean
// error, the next attempt must succeed, and nothing may be left once all is closed.
#include <rdma/fi_rma.h>
#include <unistd.h>

#include "test/faults/failing_calls.hpp"
#include "test/faults/shortage.hpp"
#include "test/faults/site.hpp"

namespace faults {
namespace {

// One attempt at a step, with something short while it matters.
class Trial {
 public:
  Trial(const Shortage& shortage, size_t amount) : shortage_(shortage), amount_(amount) {}

  // Runs `attempt` short, and then with plenty if it failed. Returns whether the shortage made a difference.
  bool run(const std::function<void()>& attempt) const {
    shortage_.begin(amount_);
    bool failed = false;
    try {
      attempt();
    } catch (const Failure& failure) {
      failed = true;
      // Wrong data has no code.
      if (failure.code() == 0 || failure.code() == FI_ETIMEDOUT) {
        shortage_.end();
        throw;
      }
    } catch (const std::bad_alloc&) {
      failed = true;
    }
    const bool refused = shortage_.end();
    try {
      if (failed) attempt();
    } catch (const Failure& failure) {
      fail(std::string("the next attempt: ") + failure.what());
    }
    return failed || refused;
  }

 private:
  const Shortage& shortage_;
  size_t amount_;
};

// Two ends in one thread, whose every operation has ended before a failure is thrown.
class Conversation {
 public:
  explicit Conversation(const Domain& domain)
      : domain_(domain), source_(domain, large_size), target_(domain, large_size, any_access) {}

  // A connection that has failed, or that is the parent's, is of no more use.
  void hang_up() {
    if (domain_.type() == FI_EP_MSG) pair_.reset();
  }

  // So that a trial has only the connecting to do. On MSG the endpoints are part of that.
  void open() {
    if (domain_.type() == FI_EP_RDM) pair_.emplace(domain_);
  }

  // In a child. An RDM endpoint has a new address there.
  void follow_fork() {
    hang_up();
    if (pair_) pair_->client().set_peer(domain_.insert(pair_->server().name()));
  }

  void say(size_t size) {
    if (!pair_) pair_.emplace(domain_);
    Endpoint& client = pair_->client();
    Endpoint& server = pair_->server();
    const Slice out = source_.slice(0, size);
    const Slice in = target_.slice(0, size);
    fill_pattern(out, ++number_);
    expect_letter(server, receive_, in, number_);
    if (receive_.done) give_up(receive_.error);
    send_letter(client, send_, out, client.peer(), number_);
    if (client.await(send_) != 0 && domain_.type() == FI_EP_MSG) give_up(send_.error);
    if (send_.error != 0) fi_cancel(&server.get()->fid, &receive_);
    if (server.await(receive_) != 0 || send_.error != 0)
      give_up(send_.error != 0 ? send_.error : receive_.error);
    check_pattern(in, number_, "a message");
  }

  void write() {
    Endpoint& client = pair_.value().client();
    const Slice out = source_.slice(0, 1000);
    fill_pattern(out, ++number_);
    const auto [address, key] = target_.remote();
    if (key == FI_KEY_NOTAVAIL) give_up(FI_ENOKEY);
    note_start(send_,
               fi_write(client.get(), out.data, out.size, out.desc, client.peer(), address, key, &send_));
    if (client.await(send_) != 0) give_up(send_.error);
    check_pattern(target_.slice(0, out.size), number_, "a write");
  }

  void say_everything() {
    for (const size_t size : {size_t{8}, size_t{20000}, large_size}) say(size);
    write();
  }

 private:
  [[noreturn]] void give_up(int error) {
    hang_up();
    fail("a transfer", error);
  }

  const Domain& domain_;
  Buffer source_;
  Buffer target_;
  Operation send_;
  Operation receive_;
  std::optional<Pair> pair_;
  uint64_t number_ = 0;
};

// Each makes what it needs, runs the trial, and closes everything.
using Step = bool (*)(const fi_info&, const Trial&);

bool discover(const fi_info& info, const Trial& trial) {
  const Options options = options_for(info.ep_attr->type);
  const Info hints = make_hints(options);
  return trial.run([&] { get_info(options, *hints); });
}

bool open_and_close(const fi_info& info, const Trial& trial) {
  return trial.run([&] {
    Domain domain(duplicate(info));
    Buffer buffer(domain, 1);
    Endpoint endpoint(domain, with_wait_fd);
    endpoint.close();
    buffer.close();
    domain.close();
  });
}

bool connect(const fi_info& info, const Trial& trial) {
  const Domain domain(duplicate(info));
  Conversation conversation(domain);
  conversation.open();
  return trial.run([&] { conversation.say(8); });
}

bool transfer(const fi_info& info, const Trial& trial) {
  const Domain domain(duplicate(info));
  Conversation conversation(domain);
  conversation.say(8);
  return trial.run([&] { conversation.say_everything(); });
}

bool close_in_use(const fi_info& info, const Trial& trial) {
  Domain domain(duplicate(info));
  std::optional<Conversation> conversation(domain);
  conversation->say(large_size);
  return trial.run([&] {
    conversation.reset();
    domain.close();
  });
}

// The shortage lasts through the handlers on both sides of the fork.
bool fork_short(const fi_info& info, const Trial& trial) {
  const Domain domain(duplicate(info));
  Conversation conversation(domain);
  conversation.say(8);
  bool mattered = false;
  Child child(
      [&](const Channel&) {
        conversation.follow_fork();
        conversation.say(8);
      },
      [&] {
        pid_t pid = -1;
        mattered = trial.run([&] { pid = static_cast<pid_t>(check_errno(fork(), "fork")); });
        return pid;
      });
  child.join();
  conversation.say(8);
  return mattered;
}

bool revive(const fi_info& info, const Trial& trial) {
  const Domain domain(duplicate(info));
  Conversation conversation(domain);
  conversation.say(8);
  Child child([&](const Channel& parent) {
    parent.send(trial.run([&] {
      conversation.follow_fork();
      conversation.say(8);
    }));
  });
  child.join("child", Deadline(3 * patience()));
  conversation.say(8);
  return child.channel().receive<bool>();
}

// A library may allocate once, for good, on its first failure. A leak happens again.
bool run_without_leak(Step step, const fi_info& info, const Trial& trial) {
  for (int tries = 0; tries < 3; ++tries) {
    const long before = live_allocations();
    const bool mattered = step(info, trial);
    if (live_allocations() <= before) return mattered;
  }
  fail("memory leaked");
}

void sweep(Step step, fi_ep_type type, const Shortage& shortage, size_t stride) {
  const Info info = get_info(options_for(type));
  // What is made once for a process is made here.
  const Shortage plenty{"", [](size_t) {}, [] { return false; }};
  step(*info, {plenty, 0});
  const Footprint before = Footprint::now();
  size_t trials = 0;
  for (size_t amount = 0;; amount += stride, ++trials) {
    try {
      if (!run_without_leak(step, *info, {shortage, amount})) break;
    } catch (const Failure& failure) {
      fail("with " + std::to_string(amount) + " to spare: " + failure.what());
    }
  }
  // The C library keeps a heap and a stack for each thread that there has been.
  Footprint::now().require_within(before, {.heap = SIZE_MAX / 2, .resident = SIZE_MAX / 2, .mappings = 4},
                                  "the process");
  remark("%zu points", trials);
}

int run(int argc, char** argv) {
  size_t stride = 1;
  for (int letter = 0; (letter = getopt(argc, argv, "n:")) != -1;) {
    require(letter == 'n', "usage: exhaustion_tests [-n STRIDE] PATTERN...");
    stride = parse_number("-n", optarg, 1, 1000);
  }
  Scenarios all;
  for (const Shortage& shortage : shortages()) {
    for (const auto& step : {std::pair{"discover", &discover},
                             {"open", &open_and_close},
                             {"connect", &connect},
                             {"transfer", &transfer},
                             {"fork", &fork_short},
                             {"revive", &revive},
                             {"close", &close_in_use}}) {
      for (const fi_ep_type type : {FI_EP_RDM, FI_EP_MSG}) {
        all.push_back({std::string(shortage.name) + "/" + step.first + "/" + type_name(type),
                       [=](const Channel&) { sweep(step.second, type, shortage, stride); }});
      }
    }
  }
  load_providers();
  return run_all(select(all, {argv + optind, argv + argc}), 3);
}

}  // namespace
}  // namespace faults

int main(int argc, char** argv) {
  return faults::guarded([&] { return faults::run(argc, argv); });
}
