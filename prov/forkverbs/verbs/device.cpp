// SPDX-License-Identifier: BSD-2-Clause
#include "verbs/device.hpp"

#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstring>
#include <map>
#include <span>

namespace forkverbs::verbs {
namespace {

// Keyed by PID and epoch, since a child in a new PID namespace can have its parent's number.
using DeviceKey = std::pair<process::Identity, std::string>;
constinit process::PerProcess<std::map<DeviceKey, std::weak_ptr<Device>>> open_devices;

class DeviceList {
 public:
  DeviceList() noexcept : list_{ibv_get_device_list(&count_)} {}
  DeviceList(const DeviceList&) = delete;
  DeviceList& operator=(const DeviceList&) = delete;
  ~DeviceList() {
    if (list_ != nullptr) ibv_free_device_list(list_);
  }

  bool failed() const noexcept { return list_ == nullptr; }
  std::span<ibv_device*> devices() const noexcept {
    return {list_, failed() ? 0 : static_cast<size_t>(count_)};
  }

 private:
  int count_ = 0;
  ibv_device** list_;
};

Result<Context> open_context(std::string_view name) noexcept {
  const DeviceList list;
  if (list.failed()) return report_failure("list the RDMA devices", errno);
  for (ibv_device* device : list.devices()) {
    if (name != ibv_get_device_name(device)) continue;
    return Context::make("open the RDMA device", [=] { return ibv_open_device(device); });
  }
  FV_WARN(FI_LOG_DOMAIN, "there is no RDMA device named %.*s: see fi_info for those that exist",
          static_cast<int>(name.size()), name.data());
  return fail(FI_ENODEV);
}

AsyncMarks* marks_of(const ibv_async_event& event) noexcept {
  switch (event.event_type) {
    case IBV_EVENT_CQ_ERR: return static_cast<AsyncMarks*>(event.element.cq->cq_context);
    case IBV_EVENT_SRQ_ERR: return static_cast<AsyncMarks*>(event.element.srq->srq_context);
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR: return static_cast<AsyncMarks*>(event.element.qp->qp_context);
    default: return nullptr;
  }
}

}  // namespace

int AsyncMarks::fatal_error() const noexcept {
  const uint64_t seen = seen_.load(std::memory_order_relaxed);
  if ((seen & bit(IBV_EVENT_QP_ACCESS_ERR)) != 0) return FI_EACCES;
  if ((seen & bit(IBV_EVENT_CQ_ERR)) != 0) return FI_EOVERRUN;
  return seen != 0 ? FI_EIO : 0;
}

Result<std::shared_ptr<Device>> Device::open(std::string_view name) {
  const process::RdmaCoreSection section;
  std::weak_ptr<Device>& known = open_devices.get()[{process::current_identity(), std::string{name}}];
  if (auto device = known.lock(); device && !device->is_dead()) return device;

  Context context;
  FV_TRY_ASSIGN(context, open_context(name));
  auto device = std::make_shared<Device>(name, std::move(context));
  FV_TRY(device->start());
  known = device;
  return device;
}

std::vector<std::string> Device::names() {
  const process::RdmaCoreSection section;
  const DeviceList list;
  std::vector<std::string> names;
  for (ibv_device* device : list.devices()) names.emplace_back(ibv_get_device_name(device));
  return names;
}

bool Device::any_allocates_its_queues() noexcept {
  const process::RdmaCoreSection section;
  const DeviceList list;
  return std::ranges::any_of(list.devices(), [](const ibv_device* device) {
    std::array<char, PATH_MAX> link{};
    std::array<char, PATH_MAX> driver{};
    std::snprintf(link.data(), link.size(), "%s/device/driver", device->ibdev_path);
    return readlink(link.data(), driver.data(), driver.size() - 1) < 0 ||
           std::strstr(driver.data(), "/mlx5") == nullptr;
  });
}

Device::~Device() {
  const process::RdmaCoreSection section;
  command_fd_.reset();
  event_fd_.reset();
  context_.reset();
}

Status Device::start() noexcept {
  FV_TRY(command_fd_.assign(context_->cmd_fd));
  FV_TRY(event_fd_.assign(context_->async_fd));
  FV_TRY(event_fd_.make_nonblocking());
  if (const Status status = fault_fd_.assign(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)); !status) {
    return report_failure("create an eventfd", status.error());
  }
  FV_TRY(control_call("query the device", [&] { return ibv_query_device(context(), &limits_); }));
  quirks_ = quirks_of(limits_);
  if (quirks_.crashes_on_srq_flush && std::exchange(limits_.max_srq, 0) != 0) {
    FV_INFO(FI_LOG_DOMAIN,
            "the driver of %s crashes when a connection on a shared receive queue fails, so none is offered: "
            "use rdma-core 64 or later, or turn FI_OFI_RXM_USE_SRX off",
            name_.c_str());
  }
  if (quirks_.adds_wrongly && std::exchange(limits_.atomic_cap, IBV_ATOMIC_NONE) != IBV_ATOMIC_NONE) {
    FV_INFO(FI_LOG_DOMAIN, "the driver of %s adds wrongly, so MSG has no atomics: use rdma-core 47 or later",
            name_.c_str());
  }
  return {};
}

Result<ibv_port_attr> Device::query_port(uint8_t port) const noexcept {
  ibv_port_attr attributes{};
  FV_TRY(control_call("query the port", [&] { return ibv_query_port(context(), port, &attributes); }));
  return attributes;
}

void Device::read_events() noexcept {
  const process::RdmaCoreSection section;
  ibv_async_event event{};
  while (ibv_get_async_event(context(), &event) == 0) {
    note(event);
    ibv_ack_async_event(&event);
  }
}

void Device::note(const ibv_async_event& event) noexcept {
  const char* what = ibv_event_type_str(event.event_type);
  AsyncMarks* marks = marks_of(event);
  if (marks != nullptr) {
    marks->note(event.event_type);
    FV_WARN(FI_LOG_DOMAIN, "%s reports \"%s\": the object that it concerns has failed, and must be reopened",
            name_.c_str(), what);
  } else if (event.event_type == IBV_EVENT_DEVICE_FATAL) {
    dead_ = true;
    FV_WARN(FI_LOG_DOMAIN, "%s has failed or was removed: close its domains, and see dmesg", name_.c_str());
  } else if (event.event_type == IBV_EVENT_PORT_ERR && quirks_.stalls_when_port_falls) {
    stall_count_.fetch_add(1, std::memory_order_relaxed);
    FV_WARN(FI_LOG_DOMAIN, "the port of %s is down, so connections that have sent may fail: check its link",
            name_.c_str());
  } else {
    FV_INFO(FI_LOG_DOMAIN, "%s reports \"%s\"", name_.c_str(), what);
    return;
  }
  fault_count_.fetch_add(1, std::memory_order_release);
  eventfd_write(fault_fd(), 1);
}

}  // namespace forkverbs::verbs
