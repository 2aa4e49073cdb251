// SPDX-License-Identifier: BSD-2-Clause
// Where a forked child's SRQ gets its doorbell record from libmlx5, and whether messages then arrive on it.
// Run it on the ConnectX model, as test/cases/mlx5.sh does.
#include <dlfcn.h>
#include <endian.h>
#include <execinfo.h>
#include <pthread.h>
#include <unistd.h>

#include <cinttypes>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <string>
#include <vector>

#include "fabtests/common/connection.hpp"
#include "fabtests/common/process.hpp"
#include "test/mlx5/protocol.hpp"

namespace {

using namespace fabtests;

constexpr size_t receive_size = 64;
constexpr uint32_t posted_receives = 3;

uintptr_t page_of(uintptr_t address) {
  return address / static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
}

struct Object {
  char kind[16];
  unsigned context;
  pid_t creator;
  // Zero unless a process destroyed it by a command.
  pid_t destroyer;
  bool lives = true;
  // Where the driver said that the queue and its doorbell record are.
  uintptr_t buffer;
  uintptr_t doorbell;
};

// Every object so far, by its number in the model's trace.
std::map<unsigned, Object> objects() {
  std::map<unsigned, Object> found;
  const char* folder = std::getenv(connectx::folder_variable);
  require(folder != nullptr, "this program is not running on the model");
  std::ifstream trace(std::string(folder) + "/trace");
  for (std::string line; std::getline(trace, line);) {
    Object object{};
    unsigned number = 0;
    if (std::sscanf(line.c_str(),
                    "create kind=%15s object=%u pid=%d context=%u buffer=%" SCNxPTR " doorbell=%" SCNxPTR,
                    object.kind, &number, &object.creator, &object.context, &object.buffer,
                    &object.doorbell) == 6) {
      found[number] = object;
    } else if (std::sscanf(line.c_str(), "destroy kind=%*s object=%u pid=%d", &number, &object.destroyer) ==
               2) {
      found[number].lives = false;
      found[number].destroyer = object.destroyer;
    }
  }
  return found;
}

// The living objects of one kind that a process created.
std::vector<Object> made_by(pid_t process, const std::string& kind) {
  std::vector<Object> found;
  for (const auto& [_, object] : objects()) {
    if (object.kind == kind && object.creator == process && object.lives) found.push_back(object);
  }
  return found;
}

Object newest_srq() {
  const std::vector<Object> srqs = made_by(getpid(), "srq");
  require(!srqs.empty(), "this process has created no SRQ");
  return srqs.back();
}

// An SRQ's doorbell record counts the receives that have been posted to it.
uint32_t receives_rung(const Object& srq) {
  return be32toh(*reinterpret_cast<const volatile uint32_t*>(srq.doorbell));
}

// Two letters from the VmFlags line of the mapping that holds the address.
bool has_vm_flag(uintptr_t address, const std::string& flag) {
  std::ifstream smaps("/proc/self/smaps");
  bool inside = false;
  for (std::string line; std::getline(smaps, line);) {
    unsigned long start = 0;
    unsigned long end = 0;
    if (std::sscanf(line.c_str(), "%lx-%lx", &start, &end) == 2) inside = start <= address && address < end;
    if (inside && line.starts_with("VmFlags:")) return line.find(" " + flag) != std::string::npos;
  }
  return false;
}

Info find_device(const char* provider, fi_ep_type type) {
  // Without an address the stock provider looks up "localhost", which a minimal system may not know.
  Info info = get_info({.provider = provider, .type = type, .source = connectx::ipv4_address});
  require(std::strcmp(info->fabric_attr->prov_name, provider) == 0, "another provider answered");
  require(std::strcmp(info->domain_attr->name, "mlx5_0") == 0, "the domain is not the simulated device");
  return info;
}

// A domain with a shared receive context, which has receives posted.
class Receiver {
 public:
  explicit Receiver(const char* provider)
      : domain_(find_device(provider, FI_EP_MSG)), buffer_(domain_, receive_size), srx_(open_srx()) {
    for (uint32_t i = 0; i < posted_receives; ++i) post();
  }

  Fid<fid_ep> open_srx() const {
    fid_ep* srx = nullptr;
    check(fi_srx_context(domain_.get(), domain_.info().rx_attr, &srx, nullptr), "fi_srx_context");
    return Fid<fid_ep>(srx);
  }

  void post() {
    const Slice slice = buffer_.slice();
    check(fi_recv(srx_.get(), slice.data, slice.size, slice.desc, FI_ADDR_UNSPEC, &operations_[posted_++]),
          "fi_recv");
  }

  void close() {
    check(close_fid(srx_), "closing the shared receive context");
    buffer_.close();
    domain_.close();
  }

 private:
  Domain domain_;
  Buffer buffer_;
  Operation operations_[posted_receives + 1];
  size_t posted_ = 0;
  Fid<fid_ep> srx_;
};

struct Fault {
  uintptr_t address;
  bool in_libmlx5;
};
const Channel* fault_channel = nullptr;

void report_fault(int, siginfo_t* info, void*) {
  // This handler, the kernel's return path, and the instruction that faulted.
  void* frames[3] = {};
  backtrace(frames, 3);
  Dl_info place{};
  const bool in_libmlx5 =
      dladdr(frames[2], &place) != 0 && std::strstr(place.dli_fname, "libmlx5") != nullptr;
  fault_channel->send(Fault{reinterpret_cast<uintptr_t>(info->si_addr), in_libmlx5});
}

void stock_child_crashes() {
  const Receiver parent("verbs");
  const Object srq = newest_srq();
  require(has_vm_flag(srq.doorbell, "dc"), "libibverbs did not keep the doorbell page out of the fork");
  // The first backtrace loads a library, which a signal handler cannot.
  void* frame = nullptr;
  backtrace(&frame, 1);

  Child child([&](const Channel& channel) {
    fault_channel = &channel;
    struct sigaction action {};
    action.sa_sigaction = report_fault;
    action.sa_flags = SA_SIGINFO | SA_RESETHAND;
    sigaction(SIGSEGV, &action, nullptr);
    static_cast<void>(parent.open_srx().release());
  });
  const Outcome outcome = child.wait();
  if (outcome.kind != Outcome::Kind::signalled || outcome.code != SIGSEGV)
    fail("the child: " + outcome.describe());
  const auto fault = child.channel().receive<Fault>();
  require(page_of(fault.address) == page_of(srq.doorbell), "the fault is not on the parent's doorbell page");
  require(fault.in_libmlx5, "the faulting instruction is not in libmlx5");
}

void stock_child_shares_the_page() {
  const Receiver parent("verbs");
  const Object parents = newest_srq();
  Child([&](const Channel&) {
    const Receiver own("verbs");
    require(newest_srq().context == parents.context, "the child has a context of its own");
    require(page_of(newest_srq().doorbell) == page_of(parents.doorbell),
            "the child has a doorbell page of its own");
  }).join();
}

// In a child, of its newest SRQ.
void check_own_doorbell(pid_t parent) {
  const Object srq = newest_srq();
  require(objects()[srq.context].creator == getpid(), "the child's SRQ is on its parent's context");
  for (const auto& [_, object] : objects()) {
    if (object.creator != parent || !object.lives || object.doorbell == 0) continue;
    require(page_of(object.doorbell) != page_of(srq.doorbell),
            "the child's doorbell record is on a page of its parent's");
  }
}

void check_nothing_crossed() {
  for (const auto& [_, object] : objects()) {
    require(object.destroyer == 0 || object.destroyer == object.creator,
            "a process destroyed another's object");
  }
}

// The child's work must leave the parent's SRQ as it was, usable and destroyable.
void beside_a_parent(const std::function<void(Receiver& inherited, pid_t parent)>& in_child) {
  Receiver parent("forkverbs");
  const pid_t pid = getpid();
  const Object srq = newest_srq();
  Child([&](const Channel&) { in_child(parent, pid); }).join();

  check_nothing_crossed();
  require(receives_rung(srq) == posted_receives, "the parent's doorbell record changed");
  parent.post();
  require(receives_rung(srq) == posted_receives + 1, "the parent's doorbell no longer rings");
  parent.close();
  require(made_by(pid, "srq").empty() && made_by(pid, "mr").empty(),
          "the parent could not destroy its objects");
}

void new_srq_on_new_domain() {
  beside_a_parent([](Receiver&, pid_t parent) {
    Receiver own("forkverbs");
    check_own_doorbell(parent);
    require(receives_rung(newest_srq()) == posted_receives, "the child's doorbell does not ring");
    own.close();
  });
}

void new_srq_on_inherited_domain() {
  beside_a_parent([](Receiver& inherited, pid_t parent) {
    const Fid<fid_ep> srx = inherited.open_srx();
    require(made_by(getpid(), "srq").size() == 2, "the child should have one revived SRQ and one new one");
    check_own_doorbell(parent);
  });
}

void revived_srq() {
  beside_a_parent([](Receiver& inherited, pid_t parent) {
    inherited.post();
    check_own_doorbell(parent);
    require(receives_rung(newest_srq()) == posted_receives + 1,
            "the inherited receives were not posted again");
    inherited.close();
  });
}

void child_closes_and_exits() {
  beside_a_parent([](Receiver& inherited, pid_t) {
    inherited.close();
    require(made_by(getpid(), "context").empty(), "closing opened the device");
    std::exit(0);
  });
}

// A message of this size is written to the registered buffer, and does not ride in its completion.
constexpr size_t message_size = 4096;

// Each child makes an SRQ and is sent messages through it, while the parent's own SRQ stays in use.
void children_receive(bool on_inherited_domain) {
  const Domain domain(find_device("forkverbs", FI_EP_MSG));
  Pair parents(domain, {.shared_receive = true});
  exchange(parents.client(), parents.server(), message_size, 1);
  const Listener listener(domain);
  const Address address = listener.name();
  const pid_t parent = getpid();
  for (uint64_t seed = 2; seed < 4; ++seed) {
    Child child([&](const Channel& channel) {
      std::optional<Domain> own;
      const Domain& used = on_inherited_domain ? domain : own.emplace(find_device("forkverbs", FI_EP_MSG));
      Endpoint endpoint = connect_to(used, address, {.shared_receive = true});
      check_own_doorbell(parent);
      const Buffer buffer(used, message_size);
      Operation arrival;
      endpoint.post_receive(arrival, buffer.slice());
      require(receives_rung(newest_srq()) == 1, "the receive was not posted to the child's SRQ");
      channel.notify();
      endpoint.complete(arrival, "the parent's message");
      check_pattern(buffer.slice(), seed, "the parent's message");
    });
    Endpoint accepted = listener.accept();
    const Buffer buffer(domain, message_size);
    fill_pattern(buffer.slice(), seed);
    child.channel().await();
    accepted.send(buffer.slice());
    child.join();
    exchange(parents.client(), parents.server(), message_size, seed);
  }
  check_nothing_crossed();
}

void srq_in_earlier_fork_handler() {
  pthread_atfork(nullptr, nullptr, [] { new Receiver("forkverbs"); });
  beside_a_parent([](Receiver&, pid_t parent) { check_own_doorbell(parent); });
}

void revived_rdm_endpoint() {
  const Domain domain(find_device("forkverbs", FI_EP_RDM));
  Endpoint endpoint(domain, {.wait = FI_WAIT_FD});
  const pid_t parent = getpid();
  const Address address = endpoint.name();
  const Object srq = newest_srq();
  const uint32_t rung = receives_rung(srq);
  require(rung != 0, "the endpoint posted no buffers");
  Child([&](const Channel&) {
    require(endpoint.name() != address, "the endpoint still has the parent's address");
    check_own_doorbell(parent);
    require(receives_rung(newest_srq()) == rung, "the child's endpoint did not post its buffers");
    endpoint.close();
  }).join();
  check_nothing_crossed();
  require(receives_rung(srq) == rung, "the parent's doorbell record changed");
  endpoint.close();
  require(made_by(parent, "srq").empty(), "the parent could not destroy its SRQ");
}

// Were these shared with a child for copy-on-write, the parent's next store would miss the NIC.
void queues_stay_in_place() {
  const Receiver receiver("forkverbs");
  const Domain domain(find_device("forkverbs", FI_EP_RDM));
  const Endpoint endpoint(domain);
  for (const char* kind : {"cq", "srq"}) {
    const std::vector<Object> queues = made_by(getpid(), kind);
    require(!queues.empty(), "a kind of queue was never created");
    for (const Object& queue : queues) {
      for (const uintptr_t address : {queue.buffer, queue.doorbell}) {
        require(has_vm_flag(address, "dc") || has_vm_flag(address, "wf"),
                "a queue or doorbell page is copied on write");
      }
    }
  }
}

struct Test {
  const char* title;
  bool fork_safe;
  void (*run)();
};

constexpr Test tests[] = {
    {"stock verbs: the child crashes in libmlx5, on its parent's doorbell page", true, stock_child_crashes},
    {"stock verbs: the child takes a record on its parent's doorbell page", false,
     stock_child_shares_the_page},
    {"a new SRQ on a new domain", true, new_srq_on_new_domain},
    {"a new SRQ on a new domain", false, new_srq_on_new_domain},
    {"a new SRQ on the inherited domain", true, new_srq_on_inherited_domain},
    {"a new SRQ on the inherited domain", false, new_srq_on_inherited_domain},
    {"messages arrive on a new SRQ on a new domain", true, [] { children_receive(false); }},
    {"messages arrive on a new SRQ on a new domain", false, [] { children_receive(false); }},
    {"messages arrive on a new SRQ on the inherited domain", true, [] { children_receive(true); }},
    {"messages arrive on a new SRQ on the inherited domain", false, [] { children_receive(true); }},
    {"a new SRQ in a fork handler that runs before the provider's", true, srq_in_earlier_fork_handler},
    {"the inherited SRQ revives, with its receives", true, revived_srq},
    {"the inherited SRQ revives, with its receives", false, revived_srq},
    {"an inherited RDM endpoint revives", true, revived_rdm_endpoint},
    {"an inherited RDM endpoint revives", false, revived_rdm_endpoint},
    {"the child closes everything and calls exit()", true, child_closes_and_exits},
    {"the driver's queues and doorbells are kept out of a fork", false, queues_stay_in_place},
};

}  // namespace

int main() {
  // Libraries that libfabric is linked with catch crashes, and write backtrace files.
  for (const int signal : {SIGSEGV, SIGBUS, SIGABRT}) std::signal(signal, SIG_DFL);
  std::puts("Real libmlx5, on a ConnectX in software");
  size_t passed = 0;
  for (const Test& test : tests) {
    const Outcome outcome = run_in_child([&] {
      test.fork_safe ? setenv("RDMAV_FORK_SAFE", "1", 1) : unsetenv("RDMAV_FORK_SAFE");
      test.run();
    });
    std::printf("%s%s: %s\n", test.title, test.fork_safe ? " (RDMAV_FORK_SAFE=1)" : "",
                outcome.describe().c_str());
    passed += outcome.ok() ? 1 : 0;
  }
  std::printf("%zu passed, %zu failed, 0 skipped\n", passed, std::size(tests) - passed);
  return passed == std::size(tests) ? 0 : 1;
}
