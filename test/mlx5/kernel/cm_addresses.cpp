// SPDX-License-Identifier: BSD-2-Clause
// An id before it connects: binding, listening, and resolving an address and a route.
#include <infiniband/verbs.h>

#include <cinttypes>
#include <cstring>
#include <random>

#include "test/mlx5/kernel/cm.hpp"

namespace connectx {
namespace {

std::map<uint32_t, CmId*> ids;
Numbers id_numbers{0};
// A fixed seed gives every run the same ports and sequence numbers.
std::minstd_rand random_numbers;

constexpr uint16_t first_free_port = 32768;
constexpr uint16_t free_port_count = 28232;
constexpr uint32_t longest_backlog = 1024;
constexpr uint64_t port_space_mask = ~uint64_t{0xffff};

bool is_own_ip(const CmAddress& address) {
  return port.link != Link::infiniband &&
         address.host() == gid_of(address.family() == AF_INET ? ipv4_address : ipv6_address);
}

bool has_default_pkey(const sockaddr_ib& address) {
  return (be16toh(address.sib_pkey) | 0x8000) == default_pkey;
}

}  // namespace

uint16_t CmAddress::size() const {
  switch (family()) {
    case AF_INET: return sizeof v4;
    case AF_INET6: return sizeof v6;
    case AF_IB: return sizeof ib;
    default: return 0;
  }
}

Gid CmAddress::host() const {
  Gid host{};
  if (family() == AF_IB) std::memcpy(host.data(), &ib.sib_addr, host.size());
  if (family() == AF_INET6) std::memcpy(host.data(), &v6.sin6_addr, host.size());
  if (family() == AF_INET) {
    host[10] = host[11] = 0xff;
    std::memcpy(&host[12], &v4.sin_addr, sizeof v4.sin_addr);
  }
  return host;
}

void CmAddress::set_host(const Gid& host) {
  if (family() == AF_IB) std::memcpy(&ib.sib_addr, host.data(), host.size());
  if (family() == AF_INET6) std::memcpy(&v6.sin6_addr, host.data(), host.size());
  if (family() == AF_INET) std::memcpy(&v4.sin_addr, &host[12], sizeof v4.sin_addr);
}

// The port lies at the same offset in both IP families.
uint16_t CmAddress::port_number() const {
  return family() == AF_IB ? static_cast<uint16_t>(be64toh(ib.sib_sid & ib.sib_sid_mask))
                           : be16toh(v4.sin_port);
}

void CmAddress::set_port_number(uint16_t number) {
  if (family() == AF_IB) {
    ib.sib_sid = (ib.sib_sid & ib.sib_sid_mask) | htobe64(number);
    ib.sib_sid_mask = ~uint64_t{0};
  } else {
    v4.sin_port = htobe16(number);
  }
}

bool CmAddress::is_wildcard() const {
  if (family() == AF_INET) return host()[12] == 127 || v4.sin_addr.s_addr == INADDR_ANY;
  return host() == Gid{} || host() == gid_of("::1");
}

const std::map<uint32_t, CmId*>& CmId::all() {
  return ids;
}

CmId::CmId(CmFile& owner, pid_t creator, uint64_t user_id, uint16_t port_space, uint8_t qp_type)
    : file(&owner),
      traced("cm_id", creator, 0),
      number_(id_numbers.take()),
      creator_(creator),
      user_id_(user_id),
      port_space_(port_space),
      qp_type_(qp_type),
      receive_psn_(random_numbers() & 0xffffff) {
  ids[number_] = this;
}

CmId::~CmId() {
  hang_up();
  ids.erase(number_);
  id_numbers.give_back(number_);
}

void CmId::report(CmEvent type, int status, const rdma_ucm_conn_param& parameters, const rdma_ucm_ece& ece) {
  if (user_id_ == 0) return;
  file->queue(
      *this,
      {user_id_, number_, static_cast<uint32_t>(type), static_cast<uint32_t>(status), {parameters}, 0, ece});
}

void CmId::later(Clock::duration delay, std::function<void(CmId&)> action) {
  after(delay, [weak = weak_from_this(), state = state_, action = std::move(action)] {
    if (const auto id = weak.lock(); id && id->state_ == state) action(*id);
  });
}

Gid CmId::gid_for(const CmAddress& address) const {
  if (!has_device_) return {};
  return port.is_roce() || address.family() == AF_IB ? address.host() : port.gids[0].gid;
}

uint64_t CmId::service_id_of(const CmAddress& address) const {
  return address.family() == AF_IB ? be64toh(address.ib.sib_sid)
                                   : uint64_t{port_space_} << 16 | address.port_number();
}

void CmId::set_option(uint32_t name, int value) {
  switch (name) {
    case RDMA_OPTION_ID_TOS: type_of_service_ = static_cast<uint8_t>(value); break;
    case RDMA_OPTION_ID_ACK_TIMEOUT:
      require(qp_type_ == IBV_QPT_RC, EINVAL);
      ack_timeout_ = static_cast<uint8_t>(value);
      break;
    case RDMA_OPTION_ID_REUSEADDR:
      require(state_ == State::idle || (value != 0 && state_ != State::listening), EINVAL);
      reuses_address_ = value != 0;
      break;
    default: require(state_ == State::idle || state_ == State::bound, EINVAL); is_single_family_ = value != 0;
  }
}

// Only the bits of a service id that its mask covers have to name a port space that the id may use.
void CmId::choose_port_space() {
  bound_space_ = port_space_;
  if (source_.family() != AF_IB) return;
  sockaddr_ib& address = source_.ib;
  const uint64_t mask = be64toh(address.sib_sid_mask) & port_space_mask;
  for (const uint16_t space : {RDMA_PS_IB, RDMA_PS_TCP, RDMA_PS_UDP}) {
    const uint64_t prefix = uint64_t{space} << 16;
    if (port_space_ != RDMA_PS_IB && port_space_ != space) continue;
    if (((be64toh(address.sib_sid) ^ prefix) & mask) != 0) continue;
    address.sib_sid = htobe64(prefix | source_.port_number());
    address.sib_sid_mask |= htobe64(port_space_mask);
    bound_space_ = space;
    return;
  }
  bound_space_ = 0;
}

int CmId::port_conflict(uint16_t number, bool may_share) const {
  for (const auto& [_, other] : ids) {
    if (other == this || other->bound_space_ != bound_space_ || other->source_.port_number() != number)
      continue;
    const bool same_family = source_.family() == other->source_.family();
    if (may_share && other->reuses_address_) continue;
    if (!same_family && *is_single_family_ && *other->is_single_family_) continue;
    if (source_.is_wildcard() || other->source_.is_wildcard()) return EADDRNOTAVAIL;
    if (same_family && source_.host() == other->source_.host()) return EADDRINUSE;
  }
  return 0;
}

void CmId::bind(const CmAddress& address) {
  require(address.size() != 0, EAFNOSUPPORT);
  require(state_ == State::idle, EINVAL);
  if (!address.is_wildcard() && address.family() == AF_IB) {
    require(!port.is_roce() && port.index_of(address.host()), ENODEV);
  } else if (!address.is_wildcard()) {
    require(is_own_ip(address), EADDRNOTAVAIL);
  }
  source_ = address;
  destination_.any.sa_family = address.family();
  if (!is_single_family_) is_single_family_ = address.family() == AF_INET;
  choose_port_space();
  require(bound_space_ != 0, EPROTONOSUPPORT);

  uint16_t number = source_.port_number();
  int error = number != 0 ? port_conflict(number, reuses_address_) : EADDRNOTAVAIL;
  const auto start = random_numbers();
  for (size_t tried = 0; source_.port_number() == 0 && error != 0 && tried < free_port_count; ++tried) {
    number = static_cast<uint16_t>(first_free_port + (start + tried) % free_port_count);
    error = port_conflict(number, false);
  }
  if (error != 0) bound_space_ = 0;
  require(error == 0, error);
  source_.set_port_number(number);
  has_device_ = !address.is_wildcard();
  state_ = State::bound;
}

void CmId::listen(uint32_t backlog) {
  backlog_ = backlog == 0 ? longest_backlog : std::min(backlog, longest_backlog);
  if (state_ != State::bound) bind({.v4 = {AF_INET}});
  if (reuses_address_) {
    const int error = port_conflict(source_.port_number(), false);
    require(error == 0, error);
  }
  reuses_address_ = false;
  state_ = State::listening;
  trace("listen pid=%d service-id=%#" PRIx64 " tos=%u", creator_, service_id_of(source_), type_of_service_);
}

void CmId::resolve_address(const CmAddress& source, const CmAddress& destination, Clock::duration timeout) {
  if (state_ != State::bound) {
    CmAddress wildcard{.ib = {destination.family()}};
    if (destination.family() == AF_IB) wildcard.ib.sib_pkey = destination.ib.sib_pkey;
    bind(source.family() != AF_UNSPEC ? source : wildcard);
  }
  require(source_.family() == destination.family(), EINVAL);
  destination_ = destination;

  const bool is_ip = destination.family() != AF_IB;
  if (destination.is_wildcard()) {
    if (!has_device_) source_.set_host(gid_of(destination.family() == AF_INET ? "127.0.0.1" : "::1"));
  } else if (is_ip) {
    require(port.link != Link::infiniband, ENETUNREACH);
    if (is_own_ip(destination)) source_.set_host(destination.host());
  } else if (!has_device_) {
    const Gid& own = port.gids[0].gid;
    require(has_default_pkey(destination.ib) && std::memcmp(own.data(), &destination.ib.sib_addr, 8) == 0,
            ENODEV);
    source_.set_host(own);
  }

  state_ = State::resolving_address;
  if (is_ip && !destination.is_wildcard() && !is_own_ip(destination)) {
    return later(timeout, [](CmId& id) {
      id.state_ = State::bound;
      id.report(CmEvent::addr_error, -ETIMEDOUT);
    });
  }
  has_device_ = true;
  state_ = State::address_resolved;
  report(CmEvent::addr_resolved);
}

// On InfiniBand this asks the subnet administrator, who may be slow. On RoCE the kernel makes up the path.
void CmId::resolve_route(Clock::duration timeout) {
  require(state_ == State::address_resolved, EINVAL);
  require(!port.is_roce() || (source_.family() != AF_IB && !source_.is_wildcard()), ENODEV);
  const auto own_if_wildcard = [&](const CmAddress& address) {
    return address.is_wildcard() ? port.gids[0].gid : gid_for(address);
  };
  const Path path{own_if_wildcard(source_), own_if_wildcard(destination_), service_id_of(destination_),
                  port.is_roce() ? type_of_service_ : uint8_t{0},
                  static_cast<uint8_t>(type_of_service_ >> 5)};
  trace("path-query pid=%d service-id=%#" PRIx64 " tos=%u", creator_, path.service_id, type_of_service_);

  int error = port.index_of(path.destination) ? 0 : EINVAL;
  if (switches.route_timeouts != 0) {
    --switches.route_timeouts;
    error = ETIMEDOUT;
  }
  if (switches.route_delay > timeout || (!port.is_up && !port.is_roce())) error = ETIMEDOUT;
  state_ = State::resolving_route;
  later(error == ETIMEDOUT ? timeout : switches.route_delay, [=](CmId& id) {
    id.state_ = error == 0 ? State::route_resolved : State::address_resolved;
    if (error == 0) id.path_ = path;
    id.report(error == 0 ? CmEvent::route_resolved : CmEvent::route_error, -error);
  });
}

void CmId::set_path(const Path& path) {
  require(state_ == State::address_resolved && port.index_of(path.source), EINVAL);
  trace("set-path pid=%d sl=%u", creator_, path.service_level);
  path_ = path;
  // A request takes its service id from the address, whatever the path says.
  path_->service_id = service_id_of(destination_);
  state_ = State::route_resolved;
  report(CmEvent::route_resolved);
}

void announce_address_change() {
  for (const auto& [_, id] : ids) {
    if (id->has_device() && id->source().family() != AF_IB) id->report(CmEvent::addr_change);
  }
}

}  // namespace connectx
