// SPDX-License-Identifier: BSD-2-Clause
#include "test/faults/peer.hpp"

#include <arpa/inet.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>
#include <sys/prctl.h>

#include <csignal>
#include <cstring>

namespace faults {
namespace {

using Kind = Order::Kind;

constexpr double for_ever = 1e6;

class Peer {
 public:
  explicit Peer(const Options& options) : site_(options), mailbox_(site_.domain()) {
    site_.is_rdm() ? expect_order() : static_cast<void>(listener_.emplace(site_.domain()));
  }

  Address name() { return listener_ ? listener_->name() : endpoint().name(); }

  void take_a_step() {
    if (const Info request = listener_ ? listener_->poll_request() : nullptr) return accept(*request);
    if (listener_ && !connection_) return sleep_on(fabric(), {&listener_->eq()->fid}, Deadline(for_ever));
    if (std::exchange(mailbox_.arrival.done, false)) return hear_order();
    if (std::exchange(incoming_.done, false)) return hear_message();
    if (stall_ && stall_->expired()) return end_stall();
    if (endpoint().progress() != 0) return;
    const Deadline wake = stall_.value_or(Deadline(for_ever));
    listener_ ? sleep_on(fabric(), {&endpoint().cq()->fid, &listener_->eq()->fid}, wake)
              : sleep_on(fabric(), {&endpoint().cq()->fid}, wake);
  }

 private:
  fid_fabric* fabric() const { return site_.domain().fabric(); }
  Endpoint& endpoint() { return connection_ ? *connection_ : site_.rdm_endpoint(); }
  void expect_order() { expect_letter(endpoint(), mailbox_.arrival, mailbox_.in(), 0); }

  void accept(const fi_info& request) {
    stall_.reset();
    connection_.reset();
    incoming_ = {};
    is_receiving_ = false;
    connection_.emplace(site_.domain(), with_wait_fd, &request);
    expect_order();
    if (fi_accept(connection_->get(), nullptr, 0) != 0) connection_.reset();
  }

  void hear_order() {
    if (mailbox_.arrival.error != 0) return site_.is_rdm() ? expect_order() : connection_.reset();
    order_ = mailbox_.letters.in;
    mailbox_.letters.out = {.number = order_.number, .window = site_.window()};
    if (site_.is_rdm()) {
      if (client_ != FI_ADDR_UNSPEC) check(fi_av_remove(site_.domain().av(), &client_, 1, 0), "fi_av_remove");
      client_ = site_.domain().insert(order_.from);
    }
    // On a connection, that receive would take the next message of any kind.
    if (site_.is_rdm() || order_.kind == Kind::weigh) expect_order();

    if (order_.kind == Kind::weigh || order_.kind == Kind::stall)
      mailbox_.letters.out.footprint = Footprint::now();
    if (order_.kind == Kind::stall) stall_.emplace(order_.seconds);
    if (order_.kind == Kind::absorb) expect_message();
    if (order_.kind == Kind::offer && site_.is_rdm()) {
      const Slice data = site_.message(0, large_size);
      check(fi_send(endpoint().get(), data.data, data.size, data.desc, client_, nullptr), "fi_send");
    }
    send_report();
    if (order_.kind == Kind::freeze) sleep(static_cast<unsigned>(order_.seconds));
  }

  // Whether it arrives is for the client to judge. The next order may come before it completes.
  void send_report() {
    const Slice out = mailbox_.out();
    site_.is_rdm() ? fi_tsend(endpoint().get(), out.data, out.size, out.desc, client_, order_.number, nullptr)
                   : fi_send(endpoint().get(), out.data, out.size, out.desc, client_, nullptr);
  }

  void end_stall() {
    stall_.reset();
    mailbox_.letters.out.footprint = Footprint::now();
    expect_message();
  }

  void expect_message() {
    if (!std::exchange(is_receiving_, true)) endpoint().post_receive(incoming_, site_.scratch());
  }

  void hear_message() {
    is_receiving_ = false;
    if (incoming_.error != 0 && connection_) return connection_.reset();
    if (order_.kind == Kind::absorb) return expect_message();
    if (order_.kind != Kind::stall) return;
    check(-incoming_.error, "a receive of the stream");
    if (incoming_.length == 0) return send_report();
    const Slice expected = site_.message(mailbox_.letters.out.stream_length++, incoming_.length);
    require(std::memcmp(site_.scratch().data, expected.data, expected.size) == 0,
            "a message of the stream was lost, repeated, reordered or wrong");
    expect_message();
  }

  Site site_;
  Mailbox<Order, Report> mailbox_;
  std::optional<Listener> listener_;
  std::optional<Endpoint> connection_;
  fi_addr_t client_ = FI_ADDR_UNSPEC;
  Order order_;
  std::optional<Deadline> stall_;
  Operation incoming_;
  bool is_receiving_ = false;
};

}  // namespace

void run_peer(fi_ep_type type, uint16_t port, const std::function<void(const Address&)>& announce) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  Options options = options_for(type);
  if (port != 0) options.service = std::to_string(port);
  try {
    Peer peer(options);
    for (announce(peer.name());;) peer.take_a_step();
  } catch (const Failure& failure) {
    remark("the peer has stopped: %s", failure.what());
    throw;
  }
}

void LocalPeer::start(uint16_t port) {
  process_.emplace([&](const Channel& parent) {
    run_peer(type_, port, [&](const Address& address) { parent.send(address); });
  });
  address_ = process_->channel().receive<Address>();
}

void LocalPeer::signal(int number) const {
  check_errno(::kill(process_.value().pid(), number), "kill");
}

void LocalPeer::restart() {
  sockaddr_in address{};
  std::memcpy(&address, address_.bytes, sizeof address);
  start(ntohs(address.sin_port));
}

Address address_of(const char* ipv4, uint16_t port) {
  sockaddr_in socket_address{.sin_family = AF_INET, .sin_port = htons(port)};
  require(inet_pton(AF_INET, ipv4, &socket_address.sin_addr) == 1, "the peer's address is not IPv4");
  Address address{.size = sizeof socket_address};
  std::memcpy(address.bytes, &socket_address, sizeof socket_address);
  return address;
}

}  // namespace faults
