// SPDX-License-Identifier: BSD-2-Clause
#include "transport/verbs/cm.hpp"

#include <algorithm>

namespace forkverbs::transport {
namespace {

constexpr int resolve_timeout_ms = 2000;
// When a large job starts, the subnet administrator can be minutes behind.
constexpr int longest_route_timeout_ms = 128'000;

// A path as the subnet administrator sends it.
ibv_path_record packed(const ibv_sa_path_rec& path) noexcept {
  constexpr unsigned exactly = 2U << 6U;
  return {.dgid = path.dgid,
          .sgid = path.sgid,
          .dlid = path.dlid,
          .slid = path.slid,
          .flowlabel_hoplimit = htobe32(be32toh(path.flow_label) << 8U | path.hop_limit),
          .tclass = path.traffic_class,
          .reversible_numpath = IBV_PATH_RECORD_REVERSIBLE | 1,
          .pkey = path.pkey,
          .qosclass_sl = htobe16(path.sl),
          .mtu = static_cast<uint8_t>(exactly | path.mtu),
          .rate = static_cast<uint8_t>(exactly | path.rate),
          .packetlifetime = static_cast<uint8_t>(exactly | path.packet_life_time)};
}

SocketAddress address_at(const sockaddr* address) noexcept {
  return SocketAddress::from(address).value_or(SocketAddress{});
}

rdma_port_space port_space(int family) noexcept {
  return family == AF_IB ? RDMA_PS_IB : RDMA_PS_TCP;
}

// librdmacm frees its PD for a device when the device's last id goes, and makes another for the next id.
// In a child it would do that on the parent's descriptor, or on whatever now has that number. So one id
// for each device stays bound for good, as far as librdmacm knows. Closing its channel ends it in the kernel.
constinit std::array<rdma_cm_id*, 256> anchors{};

bool is_anchored(const rdma_cm_id* id) noexcept {
  return std::any_of(anchors.begin(), anchors.end(), [=](const rdma_cm_id* anchor) {
    return anchor != nullptr && anchor->verbs == id->verbs;
  });
}

void add_anchor(const SocketAddress& address, rdma_port_space space) noexcept {
  auto* slot = std::find(anchors.begin(), anchors.end(), nullptr);
  rdma_event_channel* channel = slot != anchors.end() ? rdma_create_event_channel() : nullptr;
  if (channel == nullptr) return;
  rdma_cm_id* anchor = nullptr;
  if (rdma_create_id(channel, &anchor, nullptr, space) == 0) {
    if (rdma_bind_addr(anchor, address.with_port(0).get()) == 0 && anchor->verbs != nullptr &&
        !is_anchored(anchor)) {
      *slot = anchor;
    } else {
      rdma_destroy_id(anchor);
    }
  }
  rdma_destroy_event_channel(channel);
}

void anchor_device_of(rdma_cm_id* id) noexcept {
  const process::RdmaCoreSection section;
  if (id->verbs != nullptr && !is_anchored(id)) add_anchor(address_at(rdma_get_local_addr(id)), id->ps);
}

}  // namespace

void anchor_device(std::string_view name, const SocketAddress& address) noexcept {
  const process::RdmaCoreSection section;
  const auto is_of_device = [=](const rdma_cm_id* anchor) {
    return anchor != nullptr && name == ibv_get_device_name(anchor->verbs->device);
  };
  if (std::none_of(anchors.begin(), anchors.end(), is_of_device))
    add_anchor(address, port_space(address.family()));
}

Result<CmId> CmId::create(CmChannel& channel, void* owner, int family) noexcept {
  rdma_cm_id* id = nullptr;
  const rdma_port_space space = port_space(family);
  FV_TRY(verbs::control_call("create a connection id",
                             [&] { return rdma_create_id(channel.get(), &id, owner, space); }));
  return CmId{id};
}

Status CmId::bind(const SocketAddress& address) noexcept {
  SocketAddress copy = address;
  FV_TRY(verbs::control_call("bind to the address", [&] { return rdma_bind_addr(get(), copy.get()); }));
  anchor_device_of(get());
  return {};
}

Status CmId::listen(int backlog) noexcept {
  return verbs::control_call("listen", [&] { return rdma_listen(get(), backlog); });
}

Status CmId::move_to(CmChannel& channel) noexcept {
  if (id_->channel == channel.get()) return {};
  return verbs::control_call("move a connection id", [&] { return rdma_migrate_id(get(), channel.get()); });
}

Status CmId::resolve_address(const SocketAddress& source, const SocketAddress& destination) noexcept {
  SocketAddress from = source;
  SocketAddress to = destination;
  return verbs::control_call("resolve the peer's address", [&] {
    return rdma_resolve_addr(get(), from.empty() ? nullptr : from.get(), to.get(), resolve_timeout_ms);
  });
}

// On InfiniBand and RoCE, librdmacm first asks ibacm, over one socket that every child would share. The
// kernel asks ibacm too, so nothing is lost by showing librdmacm a device of neither kind for this call.
Status CmId::resolve_route() noexcept {
  route_timeout_ms_ = std::max(resolve_timeout_ms, 2 * route_timeout_ms_);
  return verbs::control_call("resolve the route", [&] {
    ibv_device device{.transport_type = IBV_TRANSPORT_UNKNOWN};
    ibv_context context{.device = &device};
    ibv_context* real = std::exchange(id_->verbs, &context);
    const int result = rdma_resolve_route(get(), route_timeout_ms_);
    id_->verbs = real;
    return result;
  });
}

Status CmId::resolve_route_like(const CmId& resolved) noexcept {
  const rdma_route& route = resolved.get()->route;
  if (route.num_paths == 0) return resolve_route();
  ibv_path_data path{.flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL,
                     .path = packed(*route.path_rec)};
  return verbs::control_call("reuse a route", [&] {
    return rdma_set_option(get(), RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &path, sizeof path);
  });
}

Status CmId::retry_route(const CmEvent& failure) noexcept {
  if (failure.status != -ETIMEDOUT) return fail(failure.error());
  if (route_timeout_ms_ < longest_route_timeout_ms) return resolve_route();
  FV_WARN(FI_LOG_EP_CTRL, "no path to %s came in four minutes: check the subnet manager",
          peer_address().text().data());
  return fail(FI_ETIMEDOUT);
}

Status CmId::set_type_of_service(std::optional<uint8_t> type) noexcept {
  if (!type) return {};
  return verbs::control_call("set the traffic class", [&] {
    return rdma_set_option(get(), RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &*type, sizeof *type);
  });
}

Status CmId::reject(PrivateData data) noexcept {
  return verbs::control_call("reject a connection", [&] {
    return rdma_reject(get(), data.data(), static_cast<uint8_t>(data.size()));
  });
}

SocketAddress CmId::local_address() const noexcept {
  return address_at(rdma_get_local_addr(get()));
}

SocketAddress CmId::peer_address() const noexcept {
  return address_at(rdma_get_peer_addr(get()));
}

std::string_view CmId::device_name() const noexcept {
  return id_->verbs != nullptr ? ibv_get_device_name(id_->verbs->device) : "";
}

int CmEvent::error() const noexcept {
  switch (type) {
    case RDMA_CM_EVENT_REJECTED: return FI_ECONNREFUSED;
    case RDMA_CM_EVENT_DISCONNECTED: return FI_ECONNRESET;
    case RDMA_CM_EVENT_DEVICE_REMOVAL: return FI_ENODEV;
    case RDMA_CM_EVENT_ADDR_ERROR:
    case RDMA_CM_EVENT_ROUTE_ERROR: return FI_EHOSTUNREACH;
    default: return status < 0 ? -status : FI_ECONNABORTED;
  }
}

Status CmChannel::open() noexcept {
  const process::RdmaCoreSection section;
  close();
  FV_TRY_ASSIGN(channel_, decltype(channel_)::make("open the connection manager", rdma_create_event_channel));
  FV_TRY(fd_.assign(channel_->fd));
  return fd_.make_nonblocking();
}

void CmChannel::close() noexcept {
  const process::RdmaCoreSection section;
  fd_.reset();
  channel_.reset();
}

std::optional<CmEvent> CmChannel::next_event() noexcept {
  const process::RdmaCoreSection section;
  rdma_cm_event* event = nullptr;
  if (rdma_get_cm_event(get(), &event) != 0) return std::nullopt;

  const bool is_request = event->event == RDMA_CM_EVENT_CONNECT_REQUEST;
  std::optional<CmEvent> copy{{.type = event->event,
                               .status = event->status,
                               .owner = (is_request ? event->listen_id : event->id)->context,
                               .request = CmId{is_request ? event->id : nullptr},
                               .parameters = event->param.conn}};
  rdma_conn_param& parameters = copy->parameters;
  if (parameters.private_data == nullptr) parameters.private_data_len = 0;
  std::copy_n(static_cast<const std::byte*>(parameters.private_data), parameters.private_data_len,
              copy->bytes.begin());
  parameters.private_data = nullptr;
  if (is_request || event->event == RDMA_CM_EVENT_ADDR_RESOLVED) anchor_device_of(event->id);
  rdma_ack_cm_event(event);
  return copy;
}

}  // namespace forkverbs::transport
