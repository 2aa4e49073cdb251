// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "core/endpoint.hpp"
#include "process/thread.hpp"
#include "rdm/receive.hpp"

namespace forkverbs::rdm {

// A reliable datagram endpoint. Its bindings and its posted receives serve every process that inherits it,
// and each process gets an Engine, and so an address, of its own.
class Endpoint final : public core::Endpoint, public core::Source, private core::Av::Listener {
 public:
  Endpoint(core::Domain& domain, core::Info info, const SocketAddress& address, void* context) noexcept;
  ~Endpoint() override;

  Status build() override;
  void abandon(bool torn) noexcept override;
  void progress_for_sibling() noexcept override {
    if (is_enabled_) engine_->progress();
  }

  void progress() noexcept override { engine_->progress(); }
  void prepare_to_sleep() noexcept override { engine_->prepare_to_sleep(); }

  // An endpoint that is not enabled has no links.
  [[gnu::always_inline]] bool send_fast(const core::Message& message) noexcept {
    return rdm::send_fast(*engine_, reporter_, message);
  }

  ssize_t send(const core::Message& message) noexcept {
    return is_enabled_ ? send_message(*engine_, transmit_limit_, message) : -FI_EOPBADSTATE;
  }

  [[gnu::always_inline]] bool receive_fast(const core::Message& request) noexcept {
    return is_enabled_ && engine_->fault() == 0 &&
           post_fast(*engine_, inbox_, request, request.peer | ignored_source_);
  }

  ssize_t receive(const core::Message& request) noexcept {
    if (!is_enabled_ || engine_->fault() != 0) [[unlikely]]
      return is_enabled_ ? -engine_->fault() : -FI_EOPBADSTATE;
    return post_receive(*engine_, request, request.peer | ignored_source_);
  }

  ssize_t transfer(const core::Rma& request) noexcept {
    return is_enabled_ ? queue_rma(*engine_, transmit_limit_, request) : -FI_EOPBADSTATE;
  }

  ssize_t apply(const core::Atomic& request) noexcept {
    return is_enabled_ ? queue_atomic(*engine_, transmit_limit_, request) : -FI_EOPBADSTATE;
  }

  static int query_atomic(fi_datatype datatype, fi_op op, fi_atomic_attr& attributes,
                          uint64_t flags) noexcept {
    return rdm::query_atomic(datatype, op, attributes, flags);
  }

  // What fi_cq_read calls, on a CQ that has no other source.
  template <class Format>
  [[gnu::always_inline]] static ssize_t read(core::Cq& cq, void* buffer, size_t count) noexcept;

 private:
  static fi_ops fid_operations;
  static fi_ops_ep endpoint_operations;
  static fi_ops_cm naming_operations;

  // In data_ops.cpp and cq_ops.cpp, which alone pay for compiling the data path.
  void install_data_operations() noexcept;
  void attach_to(core::Cq& cq);

  static int close(struct fid* handle) noexcept;
  Status bind(struct fid* handle, uint64_t flags) noexcept;
  int control(int command, void* argument);
  Status enable();
  Status start() noexcept;
  void detach() noexcept;
  int drain() noexcept;
  bool has_drained(bool& has_posted_markers) noexcept;
  void run_progress() noexcept;
  void stop_progress() noexcept;

  ssize_t cancel(void* context) noexcept;
  int get_option(int level, int name, void* value, size_t* length) noexcept;
  int set_option(int level, int name, const void* value, size_t length) noexcept;
  int get_name(void* address, size_t* length) const noexcept;
  Status set_name(const void* address, size_t length) noexcept;

  void address_added(fi_addr_t index, const core::RawAddress& address) noexcept override;
  void address_removed(fi_addr_t index, const core::RawAddress& address) noexcept override;

  template <class Visit>
  void for_each_pollable(Visit visit);

  std::unique_ptr<Engine> engine_;
  bool is_enabled_ = false;
  // All ones, which is any source, without FI_DIRECTED_RECV.
  fi_addr_t ignored_source_;
  size_t transmit_limit_;
  Reporter reporter_;
  Inbox inbox_;
  SocketAddress address_;
  core::Use<core::Av> av_;
  process::Thread progress_thread_;
  bool progress_should_stop_ = false;
};

}  // namespace forkverbs::rdm
