// SPDX-License-Identifier: BSD-2-Clause
#include "msg/cm_dispatcher.hpp"

namespace forkverbs::msg {
namespace {

constexpr Milliseconds inspection_interval = 100;

}  // namespace

CmDispatcher& CmDispatcher::of(core::Eq& eq) {
  if (!eq.source()) eq.source() = std::make_unique<CmDispatcher>(eq);
  return static_cast<CmDispatcher&>(*eq.source());
}

Result<SharedChannel> CmDispatcher::channel() {
  FV_TRY(eq_.make_current());
  if (channel_) return channel_;
  SharedChannel opened;
  FV_TRY_ASSIGN(opened, open_channel());
  FV_TRY(eq_.watch(opened->fd()));
  return channel_ = opened;
}

Status CmDispatcher::watch(verbs::Device& device) {
  const auto entry = devices_.try_emplace(&device).first;
  ++entry->second;
  Status status = eq_.watch(device.event_fd());
  if (status) status = eq_.watch(device.fault_fd(), core::Trigger::edge);
  if (!status) unwatch(device);
  return status;
}

void CmDispatcher::unwatch(verbs::Device& device) noexcept {
  const auto entry = devices_.find(&device);
  if (entry == devices_.end() || --entry->second != 0) return;
  eq_.unwatch(device.event_fd());
  eq_.unwatch(device.fault_fd());
  devices_.erase(entry);
}

uint64_t CmDispatcher::read_device_events() noexcept {
  uint64_t faults = 0;
  for (const auto& [device, users] : devices_) {
    device->read_events();
    faults += device->fault_count();
  }
  return faults;
}

void CmDispatcher::progress() noexcept {
  if (!channel_) return;
  // A fault comes first, since it is the cause of the disconnection that follows it.
  const uint64_t faults = read_device_events();
  if (const Milliseconds now = coarse_now(); faults != faults_seen_ || now >= next_inspection_) {
    faults_seen_ = faults;
    next_inspection_ = now + inspection_interval;
    for (Hook& client : clients_) static_cast<CmClient&>(client).inspect();
  }
  while (auto event = channel_->next_event()) {
    // A request that nobody has answered has no owner. If its peer gives up, accepting it fails.
    if (event->owner != nullptr) static_cast<CmClient*>(event->owner)->handle(*event);
  }
}

void CmDispatcher::abandon() noexcept {
  devices_.clear();
  channel_.reset();
  for (Hook& client : clients_) static_cast<CmClient&>(client).abandon_inherited();
}

CmClient::~CmClient() {
  if (!eq_) return;
  unlink();
  eq_->purge(subject_);
}

void CmClient::abandon_inherited() noexcept {
  if (eq_) eq_->abandon_inherited();
  if (!origin_.is_inherited()) return;
  origin_ = {};
  socket_ = {};
  abandon();
}

Status CmClient::bind_eq(core::Eq& eq) {
  if (eq_) {
    FV_WARN(FI_LOG_EP_CTRL, "the endpoint already has an EQ: bind one only");
    return fail(FI_EINVAL);
  }
  eq.abandon_inherited();
  CmDispatcher::of(eq).clients_.push_back(*this);
  eq_ = core::Use{eq};
  return {};
}

Result<SharedChannel> CmClient::channel() {
  if (eq_) return dispatcher().channel();
  FV_WARN(FI_LOG_EP_CTRL, "the endpoint has no EQ for its connection events: bind one first");
  return fail(FI_ENOEQ);
}

Status CmClient::bind_socket() {
  if (socket_) return {};
  if (address_.empty()) {
    FV_WARN(FI_LOG_EP_CTRL, "the endpoint has no address: give it one with src_addr or fi_setname");
    return fail(FI_EADDRNOTAVAIL);
  }
  SharedChannel shared;
  if (eq_) FV_TRY_ASSIGN(shared, channel());
  FV_TRY_ASSIGN(socket_, Socket::bind(address_, std::move(shared)));
  return {};
}

Status CmClient::set_name(const void* address, size_t length) {
  const auto name = SocketAddress::from(address, length);
  if (!name) return fail(FI_EINVAL);
  if (!is_idle()) return fail(FI_EOPBADSTATE);
  if (socket_ && socket_.id().local_address() == *name) return {};
  // The old socket may hold the port that the new one wants.
  socket_ = {};
  FV_TRY_ASSIGN(socket_, Socket::bind(*name));
  address_ = *name;
  return {};
}

Status CmClient::get_name(void* buffer, size_t* length) {
  if (is_idle()) FV_TRY(bind_socket());
  const int result = (socket_ ? socket_.id().local_address() : address_).copy_to(buffer, length);
  return result == 0 ? Status{} : fail(result);
}

void CmClient::post(std::unique_ptr<core::Eq::Event> event) noexcept {
  event->subject = &subject_;
  eq_->post(std::move(event));
}

}  // namespace forkverbs::msg
