// SPDX-License-Identifier: BSD-2-Clause
// The connection manager, with the rules of Linux's rdma_cm and ib_cm for RC connections.
#pragma once

#include <infiniband/ib.h>
#include <netinet/in.h>
#include <rdma/rdma_user_cm.h>

#include <deque>

#include "test/mlx5/nic/objects.hpp"

namespace connectx {

// As enum rdma_cm_event_type, whose header cannot be included beside the kernel's.
enum class CmEvent : uint32_t {
  addr_resolved,
  addr_error,
  route_resolved,
  route_error,
  connect_request,
  connect_response,
  unreachable = 7,
  rejected,
  established,
  disconnected,
  addr_change = 14,
  timewait_exit,
};

struct CmAddress {
  sa_family_t family() const { return any.sa_family; }
  // Zero for an unknown family.
  uint16_t size() const;
  Gid host() const;
  void set_host(const Gid& host);
  uint16_t port_number() const;
  void set_port_number(uint16_t number);
  // The kernel treats the loopback address as a wildcard too.
  bool is_wildcard() const;

  union {
    sockaddr_ib ib{};
    sockaddr any;
    sockaddr_in v4;
    sockaddr_in6 v6;
  };
};

struct Path {
  Gid source;
  Gid destination;
  uint64_t service_id;
  uint8_t traffic_class;
  uint8_t service_level;
  uint16_t lid = port.lid();
};

// A real fabric's is about 18, which would make a test wait 17 s for a dead peer instead of 1 s.
inline constexpr uint8_t packet_lifetime = 14;

class CmFile;

class CmId : public std::enable_shared_from_this<CmId> {
 public:
  static const std::map<uint32_t, CmId*>& all();

  CmId(CmFile& owner, pid_t creator, uint64_t user_id, uint16_t port_space, uint8_t qp_type);
  ~CmId();

  uint32_t number() const { return number_; }
  bool has_device() const { return has_device_; }
  const CmAddress& source() const { return source_; }
  const CmAddress& destination() const { return destination_; }
  const std::optional<Path>& path() const { return path_; }
  Gid gid_for(const CmAddress& address) const;
  uint64_t service_id_of(const CmAddress& address) const;
  void report(CmEvent type, int status = 0, const rdma_ucm_conn_param& parameters = {},
              const rdma_ucm_ece& ece = {});

  // Addresses and routes.
  void set_option(uint32_t name, int value);
  void bind(const CmAddress& address);
  void listen(uint32_t backlog);
  void resolve_address(const CmAddress& source, const CmAddress& destination, Clock::duration timeout);
  void resolve_route(Clock::duration timeout);
  // Takes a path that the program already has, in place of a query.
  void set_path(const Path& path);

  // Connections.
  void connect(const rdma_ucm_conn_param& parameters, const rdma_ucm_ece& ece);
  void accept(const rdma_ucm_accept& command);
  void reject(uint8_t reason, ConstBytes data);
  void notify_established();
  void disconnect();
  ib_uverbs_qp_attr qp_attributes(uint32_t qp_state) const;

  CmFile* file;
  Traced traced;
  uint32_t events_read = 0;

 private:
  enum class State {
    idle,
    bound,
    listening,
    resolving_address,
    address_resolved,
    resolving_route,
    route_resolved,
    request_sent,
    request_received,
    reply_sent,
    reply_received,
    established,
    disconnect_sent,
    disconnect_received,
    closed,
  };
  struct ConnectRequest;

  void choose_port_space();
  int port_conflict(uint16_t number, bool may_share) const;
  // Runs the action later, if this id still exists and is still in its present state.
  void later(Clock::duration delay, std::function<void(CmId&)> action);

  static CmId* find_listener(const ConnectRequest& request, uint8_t& reason);
  void send_request(const ConnectRequest& request, unsigned attempt);
  void receive_request(CmId& listener, CmId& caller, const ConnectRequest& request);
  void send_to_peer(const std::function<void(CmId&)>& message) const;
  void send_reject(uint8_t reason, ConstBytes data = {});
  void receive_reject(uint8_t reason, ConstBytes data);
  void finish_disconnect(int status);
  void close(bool has_timewait);
  void hang_up();
  bool is_connecting() const { return state_ >= State::request_sent && state_ <= State::reply_received; }

  uint32_t number_;
  pid_t creator_;
  // Zero until the program has accepted a request. Events are dropped until then.
  uint64_t user_id_;
  uint16_t port_space_;
  uint8_t qp_type_;
  State state_ = State::idle;
  bool has_device_ = false;
  CmAddress source_;
  CmAddress destination_;
  // The space in which it holds its port, which for AF_IB comes from the service id. Zero if it holds none.
  uint16_t bound_space_ = 0;
  bool reuses_address_ = false;
  std::optional<bool> is_single_family_;
  uint32_t backlog_ = 0;
  uint8_t type_of_service_ = 0;
  uint8_t ack_timeout_ = packet_lifetime + 1;
  std::optional<Path> path_;

  std::weak_ptr<CmId> peer_;
  uint32_t receive_psn_;
  uint32_t send_psn_ = 0;
  // What the queue pair is to be given.
  rdma_ucm_conn_param agreed_{};
};

class CmFile : public DeviceFile {
 public:
  CmFile(Descriptor socket, pid_t opener) : DeviceFile(std::move(socket), opener) {}

  void serve(Caller& caller) override;
  bool stops_being_readable() override;

  void adopt(std::shared_ptr<CmId> id) { ids_[id->number()] = std::move(id); }
  // The event of a connection request belongs to the listener, and names the new id.
  void queue(CmId& owner, const rdma_ucm_event_resp& event);
  size_t unread_requests(const CmId& listener) const;

 private:
  struct Queued {
    CmId* owner;
    rdma_ucm_event_resp event;
  };
  class Command;

  CmId& id_at(uint32_t number) const;
  CmId& id_on_device(uint32_t number) const;
  void create_id(const Command& command);
  void destroy_id(const Command& command);
  void migrate_id(const Command& command);
  void get_event(const Command& command);
  void set_option(const Command& command) const;
  void query(const Command& command) const;

  std::map<uint32_t, std::shared_ptr<CmId>> ids_;
  std::deque<Queued> events_;
  bool is_readable_ = false;
};

// What the kernel does when a bond fails over.
void announce_address_change();

}  // namespace connectx
