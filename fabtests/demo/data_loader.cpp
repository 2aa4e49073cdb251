// SPDX-License-Identifier: BSD-2-Clause
// A data loader. The parent opens one RDM endpoint and forks workers, which use that same endpoint to
// fetch blocks from a server. It prints a line for each step: who, a tab, and what happened.
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <deque>
#include <string>
#include <vector>

#include "fabtests/common/endpoint.hpp"
#include "fabtests/common/process.hpp"

namespace fabtests {
namespace {

constexpr size_t block_size = size_t{256} * 1024;
constexpr size_t requests_at_once = 16;

struct Settings {
  Options fabric;
  long workers = 4;
  long blocks = 8;
};

struct Request {
  Address reply_to;
  uint64_t block = 0;
};

class Server {
 public:
  explicit Server(const Options& options) : domain_(options), endpoint_(domain_) {
    for (size_t i = 0; i < requests_at_once; ++i) await_request(slots_.emplace_back(domain_));
  }

  Address name() const { return endpoint_.name(); }

  void serve_until_readable(const Channel& channel) {
    while (!channel.readable(endpoint_.progress() == 0 ? 1 : 0)) {
      for (Slot& slot : slots_) {
        if (!slot.operation.done) continue;
        if (slot.replying || slot.operation.error != 0) {
          await_request(slot);
        } else {
          reply(slot);
        }
      }
    }
  }

 private:
  // Holds a request, and then the block that answers it.
  struct Slot {
    explicit Slot(const Domain& domain) : buffer(domain, block_size) {}

    Buffer buffer;
    Operation operation;
    bool replying = false;
  };

  void await_request(Slot& slot) {
    slot.operation = {};
    slot.replying = false;
    endpoint_.post_receive(slot.operation, slot.buffer.slice(0, sizeof(Request)));
  }

  void reply(Slot& slot) {
    Request request;
    std::memcpy(&request, slot.buffer.data(), sizeof request);
    fill_pattern(slot.buffer.slice(), request.block);
    slot.operation = {};
    slot.replying = true;
    endpoint_.post_send(slot.operation, slot.buffer.slice(), client(request.reply_to));
  }

  fi_addr_t client(const Address& address) {
    for (const auto& [name, known] : clients_) {
      if (name == address) return known;
    }
    return clients_.emplace_back(address, domain_.insert(address)).second;
  }

  Domain domain_;
  std::deque<Slot> slots_;
  Endpoint endpoint_;
  std::vector<std::pair<Address, fi_addr_t>> clients_;
};

// Everything here is opened once, before the fork. Nothing in it knows which process it is in.
class Loader {
 public:
  Loader(const Options& options, const Address& server)
      : domain_(options),
        request_(domain_, sizeof(Request)),
        block_(domain_, block_size),
        endpoint_(domain_) {
    endpoint_.set_peer(domain_.insert(server));
  }

  const char* provider() const { return domain_.info().fabric_attr->prov_name; }

  void fetch(long first_block, long count) {
    for (long block = first_block; block < first_block + count; ++block) fetch(static_cast<uint64_t>(block));
  }

 private:
  void fetch(uint64_t block) {
    const Request request{endpoint_.name(), block};
    std::memcpy(request_.data(), &request, sizeof request);
    sent_ = received_ = {};
    endpoint_.post_receive(received_, block_.slice());
    endpoint_.post_send(sent_, request_.slice());
    endpoint_.complete(sent_, "the request");
    endpoint_.complete(received_, "the block");
    require(received_.length == block_size, "a block of the wrong size");
    check_pattern(block_.slice(), block, "block");
  }

  Domain domain_;
  Buffer request_;
  Buffer block_;
  Operation sent_;
  Operation received_;
  Endpoint endpoint_;
};

class Report {
 public:
  explicit Report(long blocks) : success_("ok: " + std::to_string(blocks) + " blocks, all correct") {}

  static void line(const std::string& who, const std::string& what) {
    std::printf("%s\t%s\n", who.c_str(), what.c_str());
    std::fflush(stdout);
  }

  void outcome(const std::string& who, const std::string& failure) {
    all_ok_ = all_ok_ && failure.empty();
    line(who, failure.empty() ? success_ : "FAILED: " + failure);
  }

  template <class Step>
  void attempt(const std::string& who, Step step) {
    try {
      step();
      outcome(who, "");
    } catch (const Failure& failure) {
      outcome(who, failure.what());
    }
  }

  bool all_ok() const { return all_ok_; }

 private:
  std::string success_;
  bool all_ok_ = true;
};

bool load(const Settings& settings) {
  Report report(settings.blocks);
  // Forked before libfabric is first used, the server is like a process on another host.
  const Child server([&](const Channel& parent) {
    Server blocks(settings.fabric);
    parent.send(blocks.name());
    blocks.serve_until_readable(parent);
  });
  Loader loader(settings.fabric, server.channel().receive<Address>(Deadline(60)));
  Report::line("provider", loader.provider());
  const auto fetch_share = [&](long share) { loader.fetch(share * settings.blocks, settings.blocks); };

  report.attempt("parent, before the fork", [&] { fetch_share(0); });
  std::deque<Child> workers;
  for (long worker = 1; worker <= settings.workers; ++worker) {
    workers.emplace_back([&](const Channel&) { fetch_share(worker); });
  }
  const Deadline deadline(3 * patience());
  for (size_t i = 0; i < workers.size(); ++i) {
    const Outcome outcome = workers[i].wait(deadline);
    report.outcome("worker " + std::to_string(i + 1), outcome.ok() ? "" : outcome.describe());
  }
  report.attempt("parent, afterwards", [&] { fetch_share(settings.workers + 1); });
  return report.all_ok();
}

Settings parse(int argc, char** argv) {
  Settings settings;
  const std::string letters = std::string(Options::letters) + "w:b:t:";
  for (int letter = 0; (letter = getopt(argc, argv, letters.c_str())) != -1;) {
    if (letter == 'w') {
      settings.workers = parse_number("-w", optarg, 1, 256);
    } else if (letter == 'b') {
      settings.blocks = parse_number("-b", optarg, 1, 1000000);
    } else if (letter == 't') {
      set_patience(static_cast<double>(parse_number("-t", optarg, 1, 3600)));
    } else if (!settings.fabric.parse(letter, optarg)) {
      fail(std::string("usage: data_loader [OPTION...]\n") + Options::help +
           "  -w COUNT           workers (default: 4)\n"
           "  -b COUNT           blocks of 256 KiB for each (default: 8)\n"
           "  -t SECONDS         how long to wait for a block (default: 30)");
    }
  }
  require(settings.fabric.type == FI_EP_RDM, "the loader needs an RDM endpoint");
  return settings;
}

}  // namespace
}  // namespace fabtests

int main(int argc, char** argv) {
  try {
    return fabtests::load(fabtests::parse(argc, argv)) ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "data_loader: %s\n", error.what());
    return 2;
  }
}
