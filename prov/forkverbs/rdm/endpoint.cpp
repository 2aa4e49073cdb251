// SPDX-License-Identifier: BSD-2-Clause
#include "rdm/endpoint.hpp"

#include "base/settings.hpp"

namespace forkverbs::rdm {
namespace {

using Locked = core::Domain::Locked;

bool reports_strangers(const fi_info& info) noexcept {
  return (info.caps & FI_SOURCE_ERR) != 0;
}

// Naming neither direction means both.
bool uses_direction(const fi_info& info, uint64_t direction) noexcept {
  constexpr uint64_t all = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
  return (info.caps & direction) != 0 || (info.caps & all) == 0;
}

}  // namespace

Endpoint::Endpoint(core::Domain& domain, core::Info given, const SocketAddress& address,
                   void* context) noexcept
    : core::Endpoint{domain, std::move(given), fid_operations, context},
      ignored_source_{(info().caps & FI_DIRECTED_RECV) != 0 ? 0 : any_source},
      transmit_limit_{std::clamp(info().tx_attr->size, default_transmits, max_transmits)},
      inbox_{reporter_, reports_strangers(info())},
      address_{address} {
  ops = &endpoint_operations;
  cm = &naming_operations;
  install_data_operations();
}

Endpoint::~Endpoint() {
  detach();
  reporter_.set_mode(Reporter::Mode::closing);
  engine_.reset();
  inbox_.fail_all(FI_ECANCELED);
}

template <class Visit>
void Endpoint::for_each_pollable(Visit visit) {
  if (tx().cq() != nullptr) visit(*tx().cq());
  if (rx().cq() != nullptr) visit(*rx().cq());
  reporter_.for_each_counter(visit);
}

Status Endpoint::build() {
  engine_.reset();
  inbox_.let_go_of_regions(domain().regions());
  auto engine = std::make_unique<Engine>(domain(), reporter_, inbox_);
  FV_TRY(engine->open(address_));
  engine_ = std::move(engine);
  return is_enabled_ ? start() : Status{};
}

void Endpoint::abandon(bool torn) noexcept {
  progress_thread_.join();
  // The parent keeps its port.
  address_ = address_.with_port(0);
  if (torn) {
    static_cast<void>(engine_.release());
    const size_t min_multi_receive = inbox_.min_multi_receive();
    std::construct_at(&inbox_, reporter_, reports_strangers(info()))->min_multi_receive() = min_multi_receive;
  }
  reporter_.set_mode(Reporter::Mode::inherited);
  engine_.reset();
  reporter_.set_mode(Reporter::Mode::normal);
}

Status Endpoint::bind(struct fid* handle, uint64_t flags) noexcept {
  if (is_enabled_) return fail(FI_EOPBADSTATE);
  if (auto* cq = core::object_if<core::Cq>(handle)) return bind_cq(*cq, flags);
  if (auto* counter = core::object_if<core::Counter>(handle)) {
    return &counter->domain() == &domain() ? reporter_.bind(*counter, flags) : fail(FI_EDOMAIN);
  }
  if (auto* av = core::object_if<core::Av>(handle); av != nullptr && !av_) {
    if (&av->domain() != &domain()) return fail(FI_EDOMAIN);
    av_ = core::Use{*av};
    av->add_listener(*this);
    return {};
  }
  // Connections are our own business, so an event queue has nothing to hear.
  return handle != nullptr && handle->fclass == FI_CLASS_EQ ? Status{} : fail(FI_EINVAL);
}

int Endpoint::control(int command, void* argument) {
  if (command != FI_ENABLE) return control_flags(command, argument);
  if (is_enabled_) return 0;
  const Status status = catching([this] { return enable(); });
  if (!status) detach();
  is_enabled_ = status.has_value();
  return to_code(status);
}

Status Endpoint::enable() {
  core::Cq* transmits = tx().cq();
  core::Cq* receives = rx().cq();
  if ((transmits == nullptr &&
       (receives == nullptr || uses_direction(info(), FI_SEND | FI_READ | FI_WRITE))) ||
      (receives == nullptr && uses_direction(info(), FI_RECV))) {
    FV_WARN(FI_LOG_EP_CTRL, "bind a CQ for each direction that the endpoint uses, before enabling it");
    return fail(FI_ENOCQ);
  }
  if (!av_) {
    FV_WARN(FI_LOG_EP_CTRL, "bind an address vector to the endpoint before enabling it");
    return fail(FI_ENOAV);
  }
  if (transmits == nullptr) transmits = receives;
  if (receives == nullptr) receives = transmits;
  reporter_.use_queues(*transmits, *receives);
  attach_to(*transmits);
  attach_to(*receives);
  reporter_.for_each_counter([this](core::Counter& counter) { counter.attach(*this); });
  return start();
}

// The part of enabling that a child does again.
Status Endpoint::start() noexcept {
  engine_->peers.use_av(*av_);
  engine_->is_rma_target = info().caps == 0 || (info().caps & (FI_RMA | FI_ATOMIC)) != 0;
  engine_->wants_rma_notices = (info().caps & FI_RMA_EVENT) != 0 || reporter_.counts_remote_access();
  Status status = engine_->connector.listen();
  for_each_pollable([&](core::Pollable& pollable) {
    if (status) status = pollable.watch(engine_->events().fd());
  });
  if (!status || domain().info().domain_attr->data_progress != FI_PROGRESS_AUTO) return status;
  status = progress_thread_.start<&Endpoint::run_progress>(*this, "forkverbs-rdm");
  return status ? status : verbs::report_failure("start the progress thread", status.error());
}

void Endpoint::detach() noexcept {
  for_each_pollable([this](core::Pollable& pollable) {
    pollable.detach(*this);
    if (engine_) pollable.unwatch(engine_->events().fd());
  });
}

void Endpoint::run_progress() noexcept {
  // Another sleeper may take the tick that was meant to stop us.
  constexpr int longest_sleep_ms = 1000;
  for (;; engine_->events().sleep(longest_sleep_ms)) {
    const Locked guard{domain()};
    if (progress_should_stop_) return;
    engine_->prepare_to_sleep();
  }
}

void Endpoint::stop_progress() noexcept {
  if (!progress_thread_.is_running()) return;
  {
    const Locked guard{domain()};
    progress_should_stop_ = true;
    engine_->schedule_tick(0);
  }
  progress_thread_.join();
}

bool Endpoint::has_drained(bool& has_posted_markers) noexcept {
  // Messages that were announced to us will never be received, and are not waited for.
  size_t announced = 0;
  engine_->links.for_each([&](const Link& link) { announced += link.announced; });
  if (engine_->operations.size() > announced) return false;

  // The round trip also lets our acknowledgements of the peer's last sends reach it before we are gone.
  bool is_quiet = true;
  engine_->links.for_each([&](Link& link) {
    const bool needs_marker = !has_posted_markers || !link.ring.will_empty();
    if (link.state == Link::State::established && needs_marker && link.ring.size() < SendRing::depth) {
      engine_->doorbell.post_marker(link);
    }
    // A link that is closing has yet to learn which of its sends arrived.
    is_quiet &= link.ring.empty();
  });
  has_posted_markers = true;
  return is_quiet;
}

// Returns the positive error of an accepted transmit that may not have arrived, or zero. Holds no lock while
// it sleeps, since the peer may be another thread of this process.
int Endpoint::drain() noexcept {
  // A sibling's events do not wake us.
  constexpr int longest_sleep_ms = 5;
  bool has_posted_markers = false;
  for (const Deadline deadline{static_cast<int>(settings.close_timeout * 1000)};;
       engine_->events().sleep(longest_sleep_ms)) {
    const Locked guard{domain()};
    reporter_.set_mode(Reporter::Mode::closing);
    inbox_.fail_all(FI_ECANCELED);
    engine_->prepare_to_sleep();
    if (has_drained(has_posted_markers) || deadline.passed()) {
      engine_->drop_all(FI_ETIMEDOUT);
      is_enabled_ = false;
      return reporter_.closing_error();
    }
    domain().progress_siblings(*this);
  }
}

int Endpoint::close(struct fid* handle) noexcept {
  auto& endpoint = core::object_of<Endpoint>(handle);
  const process::NoCancellation no_cancellation;
  endpoint.stop_progress();
  const int error = endpoint.domain().is_current() && endpoint.is_enabled_ ? endpoint.drain() : 0;
  if (error != 0) {
    FV_WARN(FI_LOG_EP_CTRL,
            "closed with transmits that may not have arrived (%s): wait for their completions first, or give "
            "a slow receiver longer with FI_FORKVERBS_CLOSE_TIMEOUT",
            error_text(error));
  }
  const int closed = core::MemberEntry<Endpoint>::close(handle);
  return closed != 0 ? closed : -error;
}

// Work that a peer already knows of runs to its end, as fi_cancel allows.
ssize_t Endpoint::cancel(void* context) noexcept {
  bool found = inbox_.cancel(context);
  if (!found)
    engine_->peers.for_each([&](Peer& peer) { found = found || engine_->operations.cancel(peer, context); });
  return 0;
}

int Endpoint::get_option(int level, int name, void* value, size_t* length) noexcept {
  if (level != FI_OPT_ENDPOINT || name != FI_OPT_MIN_MULTI_RECV) return -FI_ENOPROTOOPT;
  return core::get_option(inbox_.min_multi_receive(), value, length);
}

int Endpoint::set_option(int level, int name, const void* value, size_t length) noexcept {
  if (level != FI_OPT_ENDPOINT || name != FI_OPT_MIN_MULTI_RECV) return -FI_ENOPROTOOPT;
  return core::set_option(inbox_.min_multi_receive(), value, length);
}

int Endpoint::get_name(void* address, size_t* length) const noexcept {
  return engine_->connector.address().copy_to(address, length);
}

// An enabled endpoint may take it too, which lets a daemon have its dead parent's port.
Status Endpoint::set_name(const void* address, size_t length) noexcept {
  auto name = SocketAddress::from(address, length);
  if (!name || name->family() != address_.family()) return fail(FI_EINVAL);
  if (name->is_wildcard()) name = address_.with_port(name->port());
  if (*name == engine_->connector.address()) return {};
  FV_TRY(engine_->connector.bind(*name));
  address_ = *name;
  // Their peers know them by the old name.
  engine_->links.for_each([this](Link& link) { engine_->links.fail(link, FI_ECONNRESET); });
  return {};
}

void Endpoint::address_added(fi_addr_t index, const core::RawAddress& address) noexcept {
  if (!engine_) return;
  if (const PeerRef peer = engine_->peers.set_index(core::to_socket_address(address), index)) {
    engine_->receiver.relabel(*peer);
  }
}

// Its link stays, since the peer may be using it.
void Endpoint::address_removed(fi_addr_t /*index*/, const core::RawAddress& address) noexcept {
  address_added(FI_ADDR_NOTAVAIL, address);
}

constinit fi_ops Endpoint::fid_operations = [] {
  auto table = core::unsupported<fi_ops>();
  table.close = close;
  table.bind = core::MemberEntry<Endpoint>::control<&Endpoint::bind>;
  table.control = core::MemberEntry<Endpoint>::control<&Endpoint::control>;
  return table;
}();

constinit fi_ops_ep Endpoint::endpoint_operations = [] {
  auto table = core::unsupported<fi_ops_ep>();
  table.cancel = core::MemberEntry<Endpoint>::data<&Endpoint::cancel>;
  table.getopt = core::MemberEntry<Endpoint>::data<&Endpoint::get_option>;
  table.setopt = core::MemberEntry<Endpoint>::data<&Endpoint::set_option>;
  return table;
}();

constinit fi_ops_cm Endpoint::naming_operations = [] {
  auto table = core::unsupported<fi_ops_cm>();
  table.getname = core::MemberEntry<Endpoint>::data<&Endpoint::get_name>;
  table.setname = core::MemberEntry<Endpoint>::control<&Endpoint::set_name>;
  return table;
}();

}  // namespace forkverbs::rdm
