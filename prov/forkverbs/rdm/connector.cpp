// SPDX-License-Identifier: BSD-2-Clause
#include "rdm/connector.hpp"

#include <sys/random.h>

#include "base/settings.hpp"
#include "rdm/frame_writer.hpp"

namespace forkverbs::rdm {
namespace {

using State = Link::State;

// The InfiniBand CM's reason for rejecting a request to a port that nobody listens on.
constexpr int nobody_listens = 8;

unsigned timeout_ticks() noexcept {
  return static_cast<unsigned>(settings.peer_timeout) * Engine::ticks_per_second;
}

wire::Standing standing_of(const Peer& peer) noexcept {
  using Standing = wire::Standing::State;
  const Link* link = peer.link;
  if (link == nullptr) return {.state = Standing::apart};
  if (link->state == State::resolving) return {.state = Standing::resolving};
  if (link->state == State::asking) return {.state = Standing::asking};
  return {Standing::joined, link->peer_hello.incarnation, link->peer_hello.attempt};
}

void refuse(transport::CmId& request, wire::Reason reason) noexcept {
  const wire::Refusal refusal{.reason = reason};
  const process::RdmaCoreSection section;
  // It fails if the caller has withdrawn, which is no fault. Destroying the id rejects it anyway.
  rdma_reject(request.get(), &refusal, sizeof refusal);
}

void explain_mismatch(const SocketAddress& peer, wire::Reason reason) noexcept {
  if (reason == wire::Reason::no_common_version) {
    FV_WARN(FI_LOG_EP_CTRL, "%s does not speak version %u of the wire protocol: upgrade the older forkverbs",
            peer.text().data(), wire::version);
  } else {
    FV_WARN(FI_LOG_EP_CTRL, "%s is not a forkverbs RDM endpoint: use one provider on both sides",
            peer.text().data());
  }
}

}  // namespace

Status Connector::open() noexcept {
  // It must be unique, not secret, so it need not wait for entropy on a host that has just booted.
  if (getrandom(&incarnation_, sizeof incarnation_, GRND_INSECURE) < 0 &&
      TEMP_FAILURE_RETRY(getrandom(&incarnation_, sizeof incarnation_, 0)) < 0) {
    return verbs::report_failure("draw a random number", errno);
  }
  return channel_.open();
}

Status Connector::bind(const SocketAddress& address) noexcept {
  transport::CmId listener;
  FV_TRY_ASSIGN(listener, transport::CmId::create(channel_, nullptr, address.family()));
  FV_TRY(listener.bind(address));
  if (!listener.device_name().empty() && listener.device_name() != engine_.domain.device().name()) {
    FV_WARN(FI_LOG_EP_CTRL, "%s is not an address of %s: take both from one fi_info", address.text().data(),
            engine_.domain.device().name().c_str());
    return fail(FI_EADDRNOTAVAIL);
  }
  if (is_listening_) FV_TRY(listener.listen(0));
  listener_ = std::move(listener);
  address_ = listener_.local_address();
  return {};
}

Status Connector::listen() noexcept {
  // A backlog of zero is the largest that the kernel allows.
  if (!is_listening_) FV_TRY(listener_.listen(0));
  is_listening_ = true;
  return {};
}

wire::Hello Connector::hello_for(Link& link) const noexcept {
  const bool holds = engine_.receiver.hold_from_the_start(link);
  return {.flags = static_cast<uint16_t>((engine_.wants_rma_notices ? wire::wants_rma_notices : 0) |
                                         (holds ? wire::starts_held : 0)),
          .incarnation = incarnation_,
          .attempt = attempts_,
          .slot = link.slot,
          .listening_port = address_.port(),
          .key_generation = engine_.domain.regions().generation()};
}

Status Connector::start_resolving(transport::CmId& id, Link::EventOwner& owner, const SocketAddress& to) noexcept {
  FV_TRY_ASSIGN(id, transport::CmId::create(channel_, &owner, to.family()));
  engine_.expect_events();
  return id.resolve_address(address_.with_port(0), to);
}

Status Connector::prepare_queue_pair(Link& link) noexcept {
  verbs::Device& device = engine_.domain.device();
  if (link.id.device_name() != device.name()) {
    FV_WARN(FI_LOG_EP_CTRL, "%s is not reached through %s: open the domain on its network",
            link.peer->address.text().data(), device.name().c_str());
    return fail(FI_ENETUNREACH);
  }
  if (longest_transfer_ == 0) {
    ibv_port_attr port{};
    FV_TRY_ASSIGN(port, device.query_port(link.id.get()->port_num));
    longest_transfer_ = std::clamp<size_t>(port.max_msg_sz, wire::max_frame, size_t{1} << 30);
  }
  return engine_.links.create_queue_pair(link);
}

void Connector::connect(Peer& peer) noexcept {
  if (peer.link != nullptr || peer.is_linked()) return;
  const auto made = engine_.links.make(&peer);
  if (!made) return note_failure(peer, -made.error(), Prospect::hopeless);
  Link& link = **made;
  peer.link = &link;
  if (const Status status = start_resolving(link.id, link.own_events, peer.address); !status) {
    give_up(link, -status.error(), Prospect::hopeless);
  }
}

Status Connector::ask(Link& link) noexcept {
  FV_TRY(prepare_queue_pair(link));
  ++attempts_;
  link.state = State::asking;
  return link.qp.connect(link.id, bytes_of(hello_for(link)));
}

Status Connector::finish_asking(Link& link, const transport::CmEvent& event) noexcept {
  const auto [hello, fault] = wire::decode_hello(event.data());
  if (!hello) {
    explain_mismatch(link.peer->address, fault);
    return fail(EPROTO);
  }
  link.peer_hello = *hello;
  FV_TRY(link.qp.finish_connect(link.id));
  engine_.links.establish(link);
  return {};
}

void Connector::handle_events() noexcept {
  while (auto event = channel_.next_event()) {
    engine_.expect_events();
    const auto* owner = static_cast<Link::EventOwner*>(event->owner);
    if (owner == nullptr) {
      handle_listener_event(*event);
    } else if (owner->is_probe) {
      handle_probe_event(*owner->link, *event);
    } else {
      handle_link_event(*owner->link, *event);
    }
  }
}

void Connector::handle_listener_event(transport::CmEvent& event) noexcept {
  if (event.type == RDMA_CM_EVENT_CONNECT_REQUEST) return handle_request(event);
  if (event.type != RDMA_CM_EVENT_DEVICE_REMOVAL) return;
  listener_ = {};
  engine_.break_down(FI_ENODEV);
}

void Connector::handle_request(transport::CmEvent& event) noexcept {
  const SocketAddress caller = event.request.peer_address();
  const auto [hello, fault] = wire::decode_hello(event.data());
  if (!hello) {
    explain_mismatch(caller, fault);
    return refuse(event.request, fault);
  }
  auto peer = engine_.peers.with_address(caller.with_port(hello->listening_port));
  if (!peer || engine_.fault() != 0) return refuse(event.request, wire::Reason::busy);

  const wire::Decision decision = wire::decide(incarnation_, standing_of(**peer), *hello);
  if (decision == wire::Decision::crossed) return refuse(event.request, wire::Reason::crossed);
  if (decision == wire::Decision::duplicate) return refuse(event.request, wire::Reason::duplicate);
  if (!accept(event, *hello, std::move(*peer), decision) && event.request)
    refuse(event.request, wire::Reason::busy);
}

Status Connector::accept(transport::CmEvent& event, const wire::Hello& hello, PeerRef peer,
                         wire::Decision decision) noexcept {
  Link* link = nullptr;
  FV_TRY_ASSIGN(link, engine_.links.make(peer));
  link->id = std::move(event.request);
  link->id.set_owner(&link->own_events);
  link->peer_hello = hello;
  link->state = State::accepting;
  link->is_own_echo = decision == wire::Decision::accept_self;

  Status status = prepare_queue_pair(*link);
  if (status) status = link->qp.accept(link->id, event.parameters, bytes_of(hello_for(*link)));
  if (!status) {
    engine_.links.close(*link, -status.error());
  } else if (decision == wire::Decision::accept) {
    if (peer->link != nullptr) engine_.links.close(*peer->link, FI_ECONNABORTED);
    peer->link = link;
  }
  return status;
}

void Connector::handle_link_event(Link& link, const transport::CmEvent& event) noexcept {
  Status status;
  switch (event.type) {
    case RDMA_CM_EVENT_ADDR_RESOLVED: status = link.id.resolve_route(); break;
    case RDMA_CM_EVENT_ROUTE_RESOLVED: status = ask(link); break;
    case RDMA_CM_EVENT_CONNECT_RESPONSE: status = finish_asking(link, event); break;
    case RDMA_CM_EVENT_ESTABLISHED:
      // Its first frame may have come sooner.
      if (link.state == State::accepting) engine_.links.establish(link);
      break;
    case RDMA_CM_EVENT_TIMEWAIT_EXIT: break;
    case RDMA_CM_EVENT_REJECTED: return handle_rejection(link, event);
    default: return give_up(link, event.error(), Prospect::worth_retrying);
  }
  if (!status) give_up(link, -status.error(), Prospect::hopeless);
}

void Connector::handle_rejection(Link& link, const transport::CmEvent& event) noexcept {
  const auto refusal = wire::decode_refusal(event.data());
  if (refusal &&
      (refusal->reason == wire::Reason::no_common_version || refusal->reason == wire::Reason::foreign)) {
    explain_mismatch(link.peer->address, refusal->reason);
    return give_up(link, EPROTO, Prospect::hopeless);
  }
  // A full backlog, a stale queue pair number and a crossed request all pass.
  give_up(link, FI_ECONNREFUSED,
          event.status == nobody_listens ? Prospect::hopeless : Prospect::worth_retrying);
}

void Connector::give_up(Link& link, int error, Prospect prospect) noexcept {
  if (link.state == State::established) return engine_.links.fail(link, error);
  Peer& peer = *link.peer;
  const bool carried_requests = link.carries_requests();
  if (carried_requests && peer.failing_for != 0) peer.failing_for += link.quiet_for;
  engine_.links.close(link, error);
  if (carried_requests) note_failure(peer, error, prospect);
}

void Connector::note_failure(Peer& peer, int error, Prospect prospect) noexcept {
  if (peer.requests.empty() && !peer.has_turned_away) {
    peer.failing_for = 0;
    return;
  }
  if (prospect == Prospect::worth_retrying && ++peer.failing_for < timeout_ticks() / 2) {
    if (peer.is_linked()) return;
    intrusive_ptr_add_ref(&peer);
    retrying_.push_back(peer);
    return engine_.schedule_tick();
  }
  FV_WARN(FI_LOG_EP_CTRL, "cannot connect to %s (%s): check that the peer is running and its link is up",
          peer.address.text().data(), error_text(error));
  peer.failing_for = 0;
  if (std::exchange(peer.has_turned_away, false)) {
    peer.error_for_retry = error;
    peer.error_time = coarse_now();
  }
  engine_.operations.fail_waiting(peer, error);
}

bool Connector::retry() noexcept {
  List<Peer> due;
  due.swap(retrying_);
  due.clear_and_dispose([this](Peer* peer) {
    const PeerRef adopted{peer, false};
    if (!peer->requests.empty() || peer->has_turned_away) connect(*peer);
  });
  return !retrying_.empty();
}

void Connector::forget_retries() noexcept {
  retrying_.clear_and_dispose(intrusive_ptr_release);
}

// A peer that computes for minutes answers no request, and neither does a host that is gone. A second
// request, to a port that nobody can listen on, tells them apart: a live kernel rejects it at once.
void Connector::tick(Link& link) noexcept {
  constexpr unsigned patience = 2 * Engine::ticks_per_second;
  if (link.quiet_for >= timeout_ticks()) return give_up(link, FI_ETIMEDOUT, Prospect::hopeless);
  if (link.state == State::resolving || link.quiet_for < std::min(patience, timeout_ticks() / 2) ||
      link.probe)
    return;
  if (!start_resolving(link.probe, link.probe_events, link.peer->address.with_port(0))) link.probe = {};
}

void Connector::handle_probe_event(Link& link, const transport::CmEvent& event) noexcept {
  // No RC queue pair has this number, so the peer cannot take the probe for a stale copy of a connection.
  rdma_conn_param nobody{.qp_num = 1};
  const auto ask_nobody = [&] { return rdma_connect(link.probe.get(), &nobody); };
  if (event.type == RDMA_CM_EVENT_ADDR_RESOLVED && link.probe.resolve_route()) return;
  if (event.type == RDMA_CM_EVENT_ROUTE_RESOLVED && verbs::control_call("probe a peer", ask_nobody)) return;
  if (event.type == RDMA_CM_EVENT_REJECTED) link.quiet_for = link.peer->failing_for = 0;
  link.probe = {};
}

}  // namespace forkverbs::rdm
