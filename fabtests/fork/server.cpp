// SPDX-License-Identifier: BSD-2-Clause
#include "fabtests/fork/server.hpp"

#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>

#include <cstdio>
#include <cstring>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "fabtests/common/connection.hpp"
#include "fabtests/fork/protocol.hpp"

namespace fabtests::fork_suite {
namespace {

// A request must always find a receive. Over loopback, Soft-RoCE in Linux 5.10 can lock up when one does not.
constexpr size_t slots_per_connection = 3;
constexpr size_t slots_without_connections = 16;
constexpr unsigned idle_turns_before_sleeping = 4;
constexpr int sleep_ms = 2;

// One request at a time, from its arrival to its reply.
struct Slot {
  enum class Step { receive, transfer, reply };

  Slice buffer;
  Step step = Step::receive;
  bool posted = false;
  Operation operation;
  Deadline give_up;
  Header header;
  fi_addr_t client = FI_ADDR_UNSPEC;
};

// Serves one endpoint, and accepts its connection if it has one. It never waits, so a client that dies holds
// up no other.
class Responder {
 public:
  Responder(Endpoint endpoint, size_t slots, RemoteSlice window)
      : domain_(endpoint.domain()),
        stride_(domain_.prefix() + largest_message(domain_)),
        buffer_(domain_, slots * stride_),
        slots_(slots),
        window_(window),
        endpoint_(std::move(endpoint)) {
    for (size_t i = 0; i < slots; ++i) {
      slots_[i].buffer = buffer_.slice(i * stride_, stride_);
      advance(slots_[i]);
    }
    if (domain_.type() == FI_EP_MSG) check(fi_accept(endpoint_.get(), nullptr, 0), "fi_accept");
  }

  Address name() const { return endpoint_.name(); }

  // True if anything happened. Throws when the connection has ended.
  bool turn() {
    bool active = endpoint_.progress() != 0;
    for (Slot& slot : slots_) active = advance(slot) || active;
    if (active || endpoint_.eq() == nullptr) return active;
    const std::optional<Event> event = poll_event(endpoint_.eq());
    require(!event || (event->error == 0 && event->type == FI_CONNECTED), "the connection ended");
    return event.has_value();
  }

 private:
  bool advance(Slot& slot) {
    if (!slot.posted) {
      slot.operation = {};
      const ssize_t result = post(slot);
      if (result == -FI_EAGAIN && !slot.give_up.expired()) return false;
      if (result < 0) slot.operation = {.done = true, .error = static_cast<int>(-result)};
      slot.posted = true;
    }
    if (!slot.operation.done) return false;
    if (domain_.type() == FI_EP_MSG) check(-slot.operation.error, "serving a connection");
    slot.step = finish(slot);
    slot.posted = false;
    slot.give_up = Deadline();
    return true;
  }

  ssize_t post(Slot& slot) {
    const Header& header = slot.header;
    const Slice all = slot.buffer;
    fid_ep* ep = endpoint_.get();
    if (slot.step == Slot::Step::receive) {
      return fi_recv(ep, all.data, all.size, all.desc, FI_ADDR_UNSPEC, &slot.operation);
    }
    if (slot.step == Slot::Step::reply) {
      const Slice reply = as_sent(domain_, all.part(0, domain_.prefix() + header.reply_size));
      return fi_send(ep, reply.data, reply.size, reply.desc, slot.client, &slot.operation);
    }
    const auto [address, key] = header.memory;
    if (header.request == Request::read) {
      return fi_read(ep, all.data, header.memory_size, all.desc, slot.client, address, key, &slot.operation);
    }
    return fi_write(ep, all.data, header.memory_size, all.desc, slot.client, address, key, &slot.operation);
  }

  // Returns the slot's next step.
  Slot::Step finish(Slot& slot) {
    Header& header = slot.header;
    if (slot.step == Slot::Step::reply) return Slot::Step::receive;
    if (slot.step == Slot::Step::transfer) {
      header.error = slot.operation.error;
      const bool intact = has_pattern(slot.buffer.part(0, header.memory_size), header.memory_seed);
      if (header.error == 0 && !intact) header.error = FI_ECRC;
      return prepare_reply(slot);
    }
    if (!accept_request(slot)) return Slot::Step::receive;
    if (header.error != 0 || header.request == Request::echo) return prepare_reply(slot);
    if (header.request == Request::write)
      fill_pattern(slot.buffer.part(0, header.memory_size), header.memory_seed);
    return Slot::Step::transfer;
  }

  // False for a message that cannot even be answered.
  bool accept_request(Slot& slot) {
    Header& header = slot.header;
    const Slice message = slot.buffer.part(0, slot.operation.length);
    if (slot.operation.error != 0 || message.size < domain_.prefix() + sizeof header) return false;
    std::memcpy(&header, header_of(domain_, message).data, sizeof header);
    const size_t largest = largest_message(domain_);
    if (header.reply_size < sizeof header || header.reply_size > largest || header.memory_size > largest) {
      return false;
    }
    header.error = has_pattern(payload_of(domain_, message), header.seed) ? 0 : FI_ECRC;
    if (domain_.type() == FI_EP_MSG) return true;
    slot.client = find_client(header.reply_to);
    return slot.client != FI_ADDR_NOTAVAIL;
  }

  fi_addr_t find_client(const Address& address) {
    const std::string key(std::begin(address.bytes), std::end(address.bytes));
    const auto [entry, added] = clients_.try_emplace(key, FI_ADDR_NOTAVAIL);
    if (added && fi_av_insert(domain_.av(), address.bytes, 1, &entry->second, 0, nullptr) != 1) {
      entry->second = FI_ADDR_NOTAVAIL;
    }
    return entry->second;
  }

  Slot::Step prepare_reply(Slot& slot) const {
    const Slice reply = slot.buffer.part(0, domain_.prefix() + slot.header.reply_size);
    slot.header.memory = window_;
    std::memcpy(header_of(domain_, reply).data, &slot.header, sizeof slot.header);
    fill_pattern(payload_of(domain_, reply), reply_seed(slot.header.seed));
    return Slot::Step::reply;
  }

  const Domain& domain_;
  size_t stride_;
  Buffer buffer_;
  std::vector<Slot> slots_;
  RemoteSlice window_;
  std::map<std::string, fi_addr_t> clients_;
  // Last, so that it closes before the memory that its operations name.
  Endpoint endpoint_;
};

class Server {
 public:
  explicit Server(const Options& options)
      : domain_(options),
        window_(domain_, window_size, options.type == FI_EP_DGRAM ? local_access : any_access) {
    fill_pattern(window_.slice(), window_seed);
    if (domain_.type() == FI_EP_MSG) {
      listener_.emplace(domain_);
    } else {
      responders_.emplace_back(Endpoint(domain_), slots_without_connections, window_.remote());
    }
  }

  void describe(Greeting& greeting) const {
    greeting.address = listener_ ? listener_->name() : responders_.front().name();
    std::snprintf(greeting.provider, sizeof greeting.provider, "%s", domain_.info().fabric_attr->prov_name);
    std::snprintf(greeting.domain, sizeof greeting.domain, "%s", domain_.info().domain_attr->name);
  }

  bool turn() {
    if (!listener_) return responders_.front().turn();
    bool active = accept(*listener_);
    responders_.remove_if([&](Responder& responder) {
      try {
        active = responder.turn() || active;
        return false;
      } catch (const Failure&) {
        return true;
      }
    });
    return active;
  }

 private:
  bool accept(const Listener& listener) {
    try {
      const Info request = listener.poll_request();
      if (!request) return false;
      responders_.emplace_back(Endpoint(domain_, {}, request.get()), slots_per_connection, window_.remote());
    } catch (const Failure& failure) {
      // A client may die while it connects. One that lives reports its own failure.
      std::fprintf(stderr, "server: a connection was not accepted: %s\n", failure.what());
    }
    return true;
  }

  Domain domain_;
  Buffer window_;
  std::optional<Listener> listener_;
  std::list<Responder> responders_;
};

}  // namespace

void serve(const Options& options, const Channel& channel) {
  Greeting greeting;
  greeting.type = options.type;
  std::optional<Server> server;
  try {
    server.emplace(options).describe(greeting);
  } catch (const Failure& failure) {
    std::snprintf(greeting.error, sizeof greeting.error, "%s", failure.what());
  }
  channel.send(greeting);
  if (!server) return;

  unsigned idle_turns = 0;
  do {
    idle_turns = server->turn() ? 0 : idle_turns + 1;
  } while (idle_turns < idle_turns_before_sleeping || !channel.readable(sleep_ms));
}

}  // namespace fabtests::fork_suite
