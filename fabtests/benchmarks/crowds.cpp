// SPDX-License-Identifier: BSD-2-Clause
// Calls whose cost must not depend on how many receives, messages, addresses or regions there are.
#include <netinet/in.h>
#include <rdma/fi_tagged.h>

#include <deque>

#include "fabtests/benchmarks/session.hpp"
#include "fabtests/common/process.hpp"

namespace fabtests::bench {
namespace {

constexpr size_t samples = 16;
constexpr Setup setup{.caps = FI_MSG | FI_TAGGED | FI_DIRECTED_RECV | FI_RMA, .receive_depth = 16'384};

// An endpoint that sends to itself, and has `size` of whatever a measurement needs.
class Crowd {
 public:
  Crowd(Session& session, size_t size, std::string suffix)
      : session_(session), suffix_(std::move(suffix)), operations_(size) {
    endpoint_.set_peer(domain_.insert(endpoint_.name()));
    exchange(endpoint_, endpoint_, small_size, 0);
  }

  // An endpoint indexes its receives by context from its first cancel on.
  void cancel() {
    fi_cancel(&endpoint_.get()->fid, this);
    for (size_t i = 0; i < operations_.size(); ++i) check(receive(i, 0), "fi_trecvmsg");
    measure("cancel", [&](size_t i) { return fi_cancel(&endpoint_.get()->fid, &operations_[i]); });
    for (size_t i = 0; i < operations_.size(); ++i) {
      fi_cancel(&endpoint_.get()->fid, &operations_[i]);
      require(endpoint_.await(operations_[i]) == FI_ECANCELED, "a receive was not cancelled");
    }
  }

  void leave_messages() {
    for (size_t tag = 0; tag < operations_.size(); ++tag)
      endpoint_.retry("fi_tinject",
                      [&] { return fi_tinject(endpoint_.get(), nullptr, 0, endpoint_.peer(), tag); });
    exchange(endpoint_, endpoint_, small_size, 0);
  }

  void change_addresses() {
    Address address = endpoint_.name();
    std::vector<fi_addr_t> indexes;
    for (size_t i = 0; i < operations_.size(); ++i) {
      reinterpret_cast<sockaddr_in*>(address.bytes)->sin_port = htons(static_cast<uint16_t>(i + 1));
      indexes.push_back(domain_.insert(address));
    }
    measure("av-change", [&](size_t /*i*/) {
      check(fi_av_remove(domain_.av(), &indexes.back(), 1, 0), "fi_av_remove");
      return fi_av_insert(domain_.av(), address.bytes, 1, &indexes.back(), 0, nullptr);
    });
  }

  void claim() {
    for (size_t i = 0; i < operations_.size(); ++i) {
      check(receive(i, FI_PEEK | FI_CLAIM), "fi_trecvmsg");
      endpoint_.complete(operations_[i], "a peek");
    }
    measure("claim", [&](size_t i) { return receive(i, FI_CLAIM); });
  }

  // The figure is for one region.
  void revive() {
    const Mapping memory(operations_.size() * small_size);
    std::deque<Region> regions;
    for (size_t i = 0; i < operations_.size(); ++i)
      regions.emplace_back(domain_, memory.data() + i * small_size, small_size, any_access);
    Child([&](const Channel& /*channel*/) {
      count("revival", regions.size(),
            [&] { session_.meter().count([&] { return endpoint_.name().size; }); });
    }).join();
  }

 private:
  ssize_t receive(size_t i, uint64_t flags) {
    operations_[i].done = false;
    const fi_msg_tagged message{.addr = FI_ADDR_UNSPEC, .tag = i, .context = &operations_[i]};
    return fi_trecvmsg(endpoint_.get(), &message, flags | FI_COMPLETION);
  }

  // On entries in the middle, which a search from either end would have to reach.
  template <class Call>
  void measure(const std::string& figure, Call call) {
    count(figure, samples, [&] {
      for (size_t i = operations_.size() / 2; i < operations_.size() / 2 + samples; ++i)
        check(session_.meter().count([&] { return call(i); }), figure.c_str());
    });
  }

  void count(const std::string& figure, size_t calls, const std::function<void()>& work) {
    Meter& meter = session_.meter();
    meter.set_hurried(false);
    meter.start();
    work();
    session_.report(figure + suffix_, meter.stop(figure) / static_cast<double>(calls));
  }

  Session& session_;
  std::string suffix_;
  std::vector<Operation> operations_;
  Domain domain_{find_provider(session_.options(), setup)};
  Endpoint endpoint_{domain_};
};

}  // namespace

void measure_crowds(Session& session) {
  session.close_traffic();
  for (const auto& [size, suffix] : {std::pair{200, ".base"}, {2000, ""}}) {
    Crowd crowd(session, size, suffix);
    crowd.revive();
    crowd.cancel();
    crowd.leave_messages();
    crowd.change_addresses();
    crowd.claim();
  }
}

}  // namespace fabtests::bench
