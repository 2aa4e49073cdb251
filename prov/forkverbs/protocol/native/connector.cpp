// SPDX-License-Identifier: BSD-2-Clause
#include "protocol/native/connector.hpp"

#include "base/settings.hpp"

namespace forkverbs::protocol::native {
namespace {

using transport::State;

constexpr unsigned two_seconds = 2 * transport::ticks_per_second;

template <class T>
transport::Greeting greeting_of(const T& value) noexcept {
  transport::Greeting greeting{.size = sizeof value};
  static_assert(sizeof value <= sizeof greeting.bytes);
  std::memcpy(greeting.bytes.data(), &value, sizeof value);
  return greeting;
}

wire::Standing standing_of(const Peer& peer) noexcept {
  using Standing = wire::Standing::State;
  Connection* connection = peer.connection;
  if (connection == nullptr) return {.state = Standing::apart};
  if (connection->channel().state() == State::resolving) return {.state = Standing::resolving};
  if (connection->channel().state() == State::asking) return {.state = Standing::asking};
  return {Standing::joined, connection->peer_hello().incarnation, connection->peer_hello().attempt};
}

// `data` is the peer's hello or refusal.
void explain_mismatch(const SocketAddress& peer, wire::Reason reason, Bytes data) noexcept {
  if (reason == wire::Reason::no_common_version) {
    FV_WARN(FI_LOG_EP_CTRL,
            "%s speaks version %u of the wire protocol, and this endpoint version %u: run one release of "
            "forkverbs on both hosts",
            peer.text().data(), wire::decode_refusal(data)->newest_version, wire::version);
  } else {
    FV_WARN(FI_LOG_EP_CTRL, "%s is not a forkverbs RDM endpoint: use one provider on both sides",
            peer.text().data());
  }
}

bool is_wanted(const Peer& peer) noexcept {
  return !peer.requests.empty() || peer.connecting.has_turned_away;
}

}  // namespace

Status Connector::listen(bool wants_rma_notices, size_t eager_limit) noexcept {
  Transport& transport = lists_.transport;
  FV_TRY_ASSIGN(hello_.incarnation, transport.random());
  hello_.flags = wants_rma_notices ? wire::wants_rma_notices : 0;
  hello_.key_generation = transport.memory().key_generation();
  hello_.frame_size = static_cast<uint16_t>(transport.frame_size());
  hello_.eager_limit = static_cast<uint32_t>(eager_limit);
  return transport.listen();
}

Connection* Connector::create(PeerRef peer) noexcept {
  auto* connection = new (std::nothrow) Connection{lists_, std::move(peer)};
  if (connection != nullptr) connections_.push_back(*connection);
  return connection;
}

void Connector::connect(Peer& peer) noexcept {
  if (peer.connection != nullptr || peer.is_linked()) return;
  peer.connection = create(&peer);
  if (peer.connection == nullptr) return note_failure(peer, FI_ENOMEM, true);
  Channel& channel = peer.connection->channel();
  if (const Status status = lists_.transport.connect(channel, peer.address); !status)
    on_failed(channel, {.error = -status.error(), .is_final = true});
}

Result<transport::Greeting> Connector::hello_for(Channel& channel) noexcept {
  Connection& connection = Connection::of(channel);
  if (!credits_.open(connection)) return forkverbs::fail(FI_ENOMEM);
  if (channel.state() == State::resolving) ++hello_.attempt;
  wire::Hello hello = hello_;
  hello.listening_port = lists_.transport.address().port();
  if (unexpected_.is_flooded()) {
    unexpected_.hold(connection);
    hello.flags |= wire::starts_held;
  }
  if (channel.has_immediates()) hello.flags |= wire::takes_immediates;
  hello.credits = static_cast<uint8_t>(connection.flow().take_owed());
  return greeting_of(hello);
}

Channel* Connector::on_request(const SocketAddress& caller, Bytes data,
                               transport::Greeting& refusal) noexcept {
  const auto refuse = [&](wire::Reason reason) {
    refusal = greeting_of(wire::Refusal{.reason = reason});
    return nullptr;
  };
  const auto [hello, fault] = wire::decode_hello(data);
  if (!hello) {
    explain_mismatch(caller, fault, data);
    return refuse(fault);
  }
  const auto peer = peers_.with_address(caller.with_port(hello->listening_port));
  if (!peer || has_stopped_) return refuse(wire::Reason::busy);
  const wire::Decision decision = wire::decide(hello_.incarnation, standing_of(**peer), *hello);
  if (decision == wire::Decision::crossed) return refuse(wire::Reason::crossed);
  if (decision == wire::Decision::duplicate) return refuse(wire::Reason::duplicate);
  Connection* connection = create(*peer);
  if (connection == nullptr) return refuse(wire::Reason::busy);
  connection->agree_to(*hello);
  if (decision == wire::Decision::accept) {
    if ((*peer)->connection != nullptr) (*peer)->connection->close(FI_ECONNABORTED);
    (*peer)->connection = connection;
  }
  return &connection->channel();
}

Status Connector::on_answer(Channel& channel, Bytes data) noexcept {
  Connection& connection = Connection::of(channel);
  const auto [hello, fault] = wire::decode_hello(data);
  if (!hello) {
    explain_mismatch(connection.peer().address, fault, data);
    return forkverbs::fail(EPROTO);
  }
  connection.agree_to(*hello);
  return {};
}

void Connector::on_established(Channel& channel) noexcept {
  Connection& connection = Connection::of(channel);
  Peer& peer = connection.peer();
  // The far end of a connection to ourselves carries no request.
  if (!connection.carries_requests() && connection.peer_hello().incarnation != hello_.incarnation) {
    if (peer.connection != nullptr) peer.connection->close(FI_ECONNRESET);
    peer.connection = &connection;
  }
  if (connection.carries_requests()) peer.connecting = {};
  if (peer.was_removed) connection.watch();
  connection.start();
  dispatcher_.run();
}

void Connector::on_failed(Channel& channel, const transport::Failure& failure) noexcept {
  Connection& connection = Connection::of(channel);
  if (connection.is_established()) return fail(connection, failure.error);
  Peer& peer = connection.peer();
  const auto refusal = wire::decode_refusal(failure.refusal);
  const bool is_mismatch = refusal && (refusal->reason == wire::Reason::no_common_version ||
                                       refusal->reason == wire::Reason::foreign);
  if (is_mismatch) explain_mismatch(peer.address, refusal->reason, failure.refusal);
  const int error = is_mismatch ? EPROTO : failure.error;
  const bool carried_requests = connection.carries_requests();
  connection.close(error);
  if (!carried_requests) return;
  unsigned& failing_for = peer.connecting.failing_for;
  if (failing_for != 0) failing_for = failure.host_answered ? 0 : failing_for + failure.silent_ticks;
  note_failure(peer, error, is_mismatch || failure.is_final);
}

void Connector::note_failure(Peer& peer, int error, bool is_final) noexcept {
  const size_t patience = settings.peer_timeout * transport::ticks_per_second / 2;
  if (is_wanted(peer) && !is_final && ++peer.connecting.failing_for < patience) {
    if (peer.is_linked()) return;
    intrusive_ptr_add_ref(&peer);
    retrying_.push_back(peer);
    return lists_.transport.schedule_tick();
  }
  if (is_wanted(peer)) {
    FV_WARN(FI_LOG_EP_CTRL, "cannot connect to %s (%s): check that the peer is running and its link is up",
            peer.address.text().data(), error_text(error));
  }
  peer.connecting = {.error = peer.connecting.has_turned_away ? error : 0,
                     .error_time = lists_.transport.now()};
  dispatcher_.fail_waiting(peer, error);
}

void Connector::fail(Connection& connection, int error) noexcept {
  if (connection.is_closing()) return;
  Peer& peer = connection.peer();
  const bool carried_requests = connection.carries_requests();
  // A ping can time out before we hear that the peer has closed.
  const bool was_expected =
      (error == FI_ECONNRESET || error == FI_ETIMEDOUT) && connection.has_said_goodbye();
  if (!was_expected && (!connection.is_unused() || error != FI_ECONNRESET)) {
    FV_WARN(FI_LOG_EP_CTRL,
            "lost the connection to %s (%s): its transfers fail, and the next send connects again",
            peer.address.text().data(), error_text(error));
  }
  connection.close(error);
  if (!carried_requests || peer.requests.empty()) return;
  was_expected ? connect(peer) : dispatcher_.fail_waiting(peer, error);
}

void Connector::destroy(Connection& connection) noexcept {
  connection.close(connection.channel().error());
  dispatcher_.fail_begun(connection);
  credits_.close(connection);
  delete &connection;
}

void Connector::stop(int error) noexcept {
  has_stopped_ = true;
  for (Connection& connection : connections_) connection.close(error);
  retrying_.clear_and_dispose(intrusive_ptr_release);
  peers_.for_each([&](Peer& peer) { dispatcher_.fail_waiting(peer, error); });
}

void Connector::retire(Peer& peer) noexcept {
  if (peer.connection == nullptr || !peer.connection->is_established()) return;
  peer.connection->watch();
  if (settings.av_remove_cleanup) wind_down(*peer.connection);
}

// Ends an unused connection of which one side has removed the other. The side that closes is the one that
// heard the goodbye, when it knows that none of its frames is on the way. True while there is more to do.
bool Connector::wind_down(Connection& connection) noexcept {
  const bool is_removed = connection.peer().was_removed && connection.carries_requests();
  const bool may_close = connection.has_heard_goodbye() || (is_removed && settings.av_remove_cleanup);
  if (!connection.is_unused()) {
    if (connection.has_heard_goodbye()) connection.stay();
  } else if (may_close && connection.channel().is_idle()) {
    connection.close(FI_ECONNRESET);
    return false;
  } else if (may_close) {
    connection.channel().ping();
  } else if (is_removed && !connection.has_said_goodbye() &&
             connection.count_silent_tick(Connection::Timer::goodbye) >= two_seconds) {
    connection.say_goodbye();
  }
  return is_removed || connection.has_heard_goodbye();
}

void Connector::tick(Connection& connection) noexcept {
  if (!connection.is_established() || !(wind_down(connection) || connection.waits_for_peer()))
    return connection.Hook<Watched>::unlink();
  // It may have stopped for want of memory, which no event will cure.
  connection.wake();
  // A dead host fails to acknowledge a ping.
  const bool is_due =
      connection.count_silent_tick(Connection::Timer::keepalive) % two_seconds == two_seconds - 1;
  if (is_due && connection.is_established()) connection.channel().ping();
}

bool Connector::tick() noexcept {
  for_each_item(lists_.watched, [this](Connection& connection) { tick(connection); });
  List<Peer> due;
  due.swap(retrying_);
  due.clear_and_dispose([this](Peer* peer) {
    const PeerRef adopted{peer, false};
    if (is_wanted(*peer)) connect(*peer);
  });
  return !retrying_.empty() || !lists_.watched.empty();
}

}  // namespace forkverbs::protocol::native
