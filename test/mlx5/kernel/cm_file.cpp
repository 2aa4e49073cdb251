// SPDX-License-Identifier: BSD-2-Clause
// The connection manager's device file: its commands and its queue of events.
#include <infiniband/sa.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>

#include "test/mlx5/kernel/cm.hpp"

namespace connectx {
namespace {

constexpr uint32_t primary_path = IB_PATH_GMP | IB_PATH_PRIMARY | IB_PATH_BIDIRECTIONAL;

CmAddress address_in(const __kernel_sockaddr_storage& storage, uint16_t size) {
  CmAddress address;
  std::memcpy(&address.ib, &storage, std::min<size_t>(size, sizeof address.ib));
  require(address.size() == size, EINVAL);
  return address;
}

// An IP address as InfiniBand sees it.
CmAddress as_gid(const CmId& id, const CmAddress& address) {
  if (address.family() == AF_IB) return address;
  CmAddress converted{.ib = {AF_IB, htobe16(id.has_device() ? default_pkey : 0)}};
  converted.set_host(id.gid_for(address));
  converted.ib.sib_sid = htobe64(id.service_id_of(address));
  return converted;
}

ibv_path_record record_of(const Path& path) {
  constexpr uint8_t exactly = 2 << 6;
  constexpr uint8_t reversible = 1 << 7;
  ibv_path_record record{.service_id = htobe64(path.service_id),
                         .dlid = htobe16(port.lid()),
                         .slid = htobe16(port.lid()),
                         .flowlabel_hoplimit = htobe32(port.is_roce() ? 64 : 0),
                         .tclass = path.traffic_class,
                         .reversible_numpath = reversible | 1,
                         .pkey = htobe16(default_pkey),
                         .qosclass_sl = htobe16(path.service_level),
                         .mtu = static_cast<uint8_t>(exactly | port.mtu()),
                         .rate = exactly | IBV_RATE_100_GBPS,
                         .packetlifetime = exactly | packet_lifetime};
  std::ranges::copy(path.source, record.sgid.raw);
  std::ranges::copy(path.destination, record.dgid.raw);
  return record;
}

Path path_in(const ibv_path_record& record) {
  return {std::to_array(record.sgid.raw),
          std::to_array(record.dgid.raw),
          be64toh(record.service_id),
          record.tclass,
          static_cast<uint8_t>(be16toh(record.qosclass_sl) & 0xf),
          be16toh(record.dlid)};
}

}  // namespace

// The bytes of one write.
class CmFile::Command {
 public:
  explicit Command(Caller& from) : caller(from) {
    require(caller.request().size >= sizeof header, EINVAL);
    caller.copy_in(caller.request().data, bytes_of(header));
    require(sizeof header + header.in <= caller.request().size, EINVAL);
  }

  // An older library sends a shorter command. Missing bytes read as zero.
  template <class T>
  T as() const {
    T command{};
    caller.copy_in(caller.request().data + sizeof header,
                   bytes_of(command).first(std::min<size_t>(header.in, sizeof command)));
    return command;
  }

  template <class T>
  void respond(uint64_t address, const T& response) const {
    caller.copy_out(address, const_bytes_of(response).first(std::min<size_t>(header.out, sizeof response)));
  }

  Caller& caller;
  rdma_ucm_cmd_hdr header{};
};

void CmFile::serve(Caller& caller) {
  // The kernel takes a write only with the credentials that opened the file, and a fork copies those.
  require(caller.pid() == opener(), EACCES);
  const Command command{caller};
  using std::chrono::milliseconds;
  switch (command.header.cmd) {
    case RDMA_USER_CM_CMD_CREATE_ID: return create_id(command);
    case RDMA_USER_CM_CMD_DESTROY_ID: return destroy_id(command);
    case RDMA_USER_CM_CMD_MIGRATE_ID: return migrate_id(command);
    case RDMA_USER_CM_CMD_GET_EVENT: return get_event(command);
    case RDMA_USER_CM_CMD_SET_OPTION: return set_option(command);
    case RDMA_USER_CM_CMD_QUERY: return query(command);
    case RDMA_USER_CM_CMD_BIND: {
      const auto asked = command.as<rdma_ucm_bind>();
      return id_at(asked.id).bind(address_in(asked.addr, asked.addr_size));
    }
    case RDMA_USER_CM_CMD_LISTEN: {
      const auto asked = command.as<rdma_ucm_listen>();
      return id_at(asked.id).listen(asked.backlog);
    }
    case RDMA_USER_CM_CMD_RESOLVE_ADDR: {
      const auto asked = command.as<rdma_ucm_resolve_addr>();
      return id_at(asked.id).resolve_address(address_in(asked.src_addr, asked.src_size),
                                             address_in(asked.dst_addr, asked.dst_size),
                                             milliseconds{asked.timeout_ms});
    }
    case RDMA_USER_CM_CMD_RESOLVE_ROUTE: {
      const auto asked = command.as<rdma_ucm_resolve_route>();
      return id_on_device(asked.id).resolve_route(milliseconds{asked.timeout_ms});
    }
    case RDMA_USER_CM_CMD_INIT_QP_ATTR: {
      const auto asked = command.as<rdma_ucm_init_qp_attr>();
      return command.respond(asked.response, id_on_device(asked.id).qp_attributes(asked.qp_state));
    }
    case RDMA_USER_CM_CMD_CONNECT: {
      const auto asked = command.as<rdma_ucm_connect>();
      return id_on_device(asked.id).connect(asked.conn_param, asked.ece);
    }
    case RDMA_USER_CM_CMD_ACCEPT: {
      const auto asked = command.as<rdma_ucm_accept>();
      return id_on_device(asked.id).accept(asked);
    }
    case RDMA_USER_CM_CMD_REJECT: {
      const auto asked = command.as<rdma_ucm_reject>();
      const ConstBytes data = const_bytes_of(asked.private_data).first(asked.private_data_len);
      return id_on_device(asked.id).reject(asked.reason, data);
    }
    case RDMA_USER_CM_CMD_NOTIFY: {
      const auto asked = command.as<rdma_ucm_notify>();
      require(asked.event == IBV_EVENT_COMM_EST, EINVAL);
      return id_on_device(asked.id).notify_established();
    }
    case RDMA_USER_CM_CMD_DISCONNECT: return id_on_device(command.as<rdma_ucm_disconnect>().id).disconnect();
    default: throw Refusal{ENOSYS};
  }
}

CmId& CmFile::id_at(uint32_t number) const {
  const auto found = ids_.find(number);
  require(found != ids_.end(), CmId::all().contains(number) ? EINVAL : ENOENT);
  return *found->second;
}

CmId& CmFile::id_on_device(uint32_t number) const {
  CmId& id = id_at(number);
  require(id.has_device(), EINVAL);
  return id;
}

void CmFile::create_id(const Command& command) {
  const auto asked = command.as<rdma_ucm_create_id>();
  const bool is_datagram = asked.ps == RDMA_PS_UDP || asked.ps == RDMA_PS_IPOIB;
  require(is_datagram || asked.ps == RDMA_PS_TCP || asked.ps == RDMA_PS_IB, EINVAL);
  const uint8_t type =
      asked.ps == RDMA_PS_IB ? asked.qp_type : static_cast<uint8_t>(is_datagram ? IBV_QPT_UD : IBV_QPT_RC);
  const auto id = std::make_shared<CmId>(*this, command.caller.pid(), asked.uid, asked.ps, type);
  command.respond(asked.response, rdma_ucm_create_id_resp{id->number()});
  adopt(id);
}

void CmFile::destroy_id(const Command& command) {
  const auto asked = command.as<rdma_ucm_destroy_id>();
  CmId& id = id_at(asked.id);
  command.respond(asked.response, rdma_ucm_destroy_id_resp{id.events_read});
  id.traced.set_destroyer(command.caller.pid());
  // A listener's unread requests go with it.
  for (const Queued& queued : events_) {
    if (queued.owner == &id && queued.event.id != asked.id) ids_.erase(queued.event.id);
  }
  std::erase_if(events_, [&](const Queued& queued) { return queued.owner == &id; });
  ids_.erase(asked.id);
}

void CmFile::migrate_id(const Command& command) {
  const auto asked = command.as<rdma_ucm_migrate_id>();
  const auto found = CmId::all().find(asked.id);
  require(found != CmId::all().end(), ENOENT);
  CmId& id = *found->second;
  CmFile& old = *id.file;
  command.respond(asked.response, rdma_ucm_migrate_resp{id.events_read});
  if (&old == this) return;
  const auto move_here = [&](uint32_t number) {
    if (auto node = old.ids_.extract(number)) ids_.insert(std::move(node)).position->second->file = this;
  };
  move_here(asked.id);
  for (const Queued& queued : old.events_) {
    if (queued.owner != &id) continue;
    move_here(queued.event.id);
    queue(id, queued.event);
  }
  std::erase_if(old.events_, [&](const Queued& queued) { return queued.owner == &id; });
}

void CmFile::queue(CmId& owner, const rdma_ucm_event_resp& event) {
  trace("cm-event object=%u type=%u status=%d", owner.traced.serial(), event.event,
        static_cast<int>(event.status));
  events_.push_back({&owner, event});
  if (!std::exchange(is_readable_, true)) send(socket(), "!", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
}

bool CmFile::stops_being_readable() {
  return events_.empty() && std::exchange(is_readable_, false);
}

size_t CmFile::unread_requests(const CmId& listener) const {
  return static_cast<size_t>(std::ranges::count(events_, &listener, &Queued::owner));
}

void CmFile::get_event(const Command& command) {
  require(!events_.empty(), EAGAIN);
  command.respond(command.as<rdma_ucm_get_event>().response, events_.front().event);
  ++events_.front().owner->events_read;
  events_.pop_front();
}

void CmFile::set_option(const Command& command) const {
  const auto asked = command.as<rdma_ucm_set_option>();
  CmId& id = id_at(asked.id);
  if (asked.level == RDMA_OPTION_IB && asked.optname == RDMA_OPTION_IB_PATH) {
    require(asked.optlen % sizeof(ibv_path_data) == 0, EINVAL);
    std::vector<ibv_path_data> given(asked.optlen / sizeof(ibv_path_data));
    command.caller.copy_in(asked.optval, std::as_writable_bytes(std::span{given}));
    const auto primary = std::ranges::find(given, primary_path, &ibv_path_data::flags);
    require(primary != given.end(), EINVAL);
    return id.set_path(path_in(primary->path));
  }
  require(asked.level == RDMA_OPTION_ID && asked.optname <= RDMA_OPTION_ID_ACK_TIMEOUT, ENOSYS);
  const auto read = [&](auto value) -> int {
    require(asked.optlen == sizeof value, EINVAL);
    command.caller.copy_in(asked.optval, bytes_of(value));
    return value;
  };
  const bool is_byte = asked.optname == RDMA_OPTION_ID_TOS || asked.optname == RDMA_OPTION_ID_ACK_TIMEOUT;
  id.set_option(asked.optname, is_byte ? read(uint8_t{}) : read(int{}));
}

void CmFile::query(const Command& command) const {
  const auto asked = command.as<rdma_ucm_query>();
  const CmId& id = id_at(asked.id);
  if (asked.option == RDMA_USER_CM_QUERY_PATH) {
    struct {
      uint32_t count, reserved, flags, also_reserved;
      ibv_path_record record;
    } paths{};
    if (id.path()) paths = {1, 0, primary_path, 0, record_of(*id.path())};
    return command.respond(asked.response, paths);
  }
  require(asked.option == RDMA_USER_CM_QUERY_ADDR || asked.option == RDMA_USER_CM_QUERY_GID, ENOSYS);
  const bool wants_gids = asked.option == RDMA_USER_CM_QUERY_GID;
  const CmAddress source = wants_gids ? as_gid(id, id.source()) : id.source();
  const CmAddress destination = wants_gids ? as_gid(id, id.destination()) : id.destination();
  rdma_ucm_query_addr_resp response{.src_size = source.size(), .dst_size = destination.size()};
  std::memcpy(&response.src_addr, &source, source.size());
  std::memcpy(&response.dst_addr, &destination, destination.size());
  if (id.has_device()) {
    response.node_guid = htobe64(node_guid);
    response.port_num = 1;
    response.pkey = htobe16(default_pkey);
  }
  command.respond(asked.response, response);
}

}  // namespace connectx
