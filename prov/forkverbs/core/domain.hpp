// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <rdma/fi_domain.h>

#include <array>
#include <boost/intrusive/list.hpp>
#include <memory>
#include <optional>

#include "base/intrusive.hpp"
#include "core/fabric.hpp"
#include "core/info.hpp"
#include "core/mr_table.hpp"
#include "core/pin_request.hpp"
#include "memory/protection_domain.hpp"
#include "process/locks.hpp"
#include "verbs/device.hpp"

namespace forkverbs::core {

// Part of a domain that has live state: whatever the kernel or the NIC knows of. The rest of the object is
// its description, which is plain memory and so is valid in a child. Opening and reviving both call build().
class Member : public boost::intrusive::list_base_hook<> {
 public:
  // A member may rely on those of an earlier stage.
  enum class Stage { queue, shared, endpoint };

  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;

  Domain& domain() const noexcept { return *domain_; }

  // Makes the live state from the description. May throw std::bad_alloc, and be tried again after failing.
  virtual Status build() = 0;

  // Drops live state that is the parent's, if there is any, and cancels the work that was in flight.
  // `torn` means that the fork interrupted the data path, whose queues must then not even be read.
  virtual void abandon(bool torn) noexcept = 0;

  // Makes progress, since a member that is closing may be waiting for this one.
  virtual void progress_for_sibling() noexcept {}

 protected:
  Member(Domain& domain, Stage stage) noexcept;
  virtual ~Member();

 private:
  friend class Domain;

  Use<Domain> domain_;
  Stage stage_;
  bool needs_build_ = false;
};

// The unit of locking and of revival.
class Domain final : public Object<fid_domain, FI_CLASS_DOMAIN>, public Hook<> {
 public:
  // Guards a call under FI_THREAD_SAFE, and every cold call.
  class Locked {
   public:
    static bool try_enter(Domain& domain) noexcept {
      domain.lock_.lock();
      return true;
    }

    explicit Locked(Domain& domain) noexcept : domain_{domain} { domain.lock_.lock(); }
    Locked(Domain& domain, std::adopt_lock_t /*entered*/) noexcept : domain_{domain} {}
    Locked(const Locked&) = delete;
    Locked& operator=(const Locked&) = delete;
    ~Locked() {
      if (domain_.has_pin_requests_) [[unlikely]]
        domain_.serve_pin_requests();
      domain_.lock_.unlock();
    }

   private:
    Domain& domain_;
  };

  // Guards a call under FI_THREAD_DOMAIN. It keeps out nothing but a fork.
  class Unlocked {
   public:
    static bool try_enter(Domain& domain) noexcept { return domain.lock_.try_enter(); }

    Unlocked(Domain& domain, std::adopt_lock_t /*entered*/) noexcept : domain_{domain} {}
    Unlocked(const Unlocked&) = delete;
    Unlocked& operator=(const Unlocked&) = delete;
    ~Unlocked() {
      if (domain_.has_pin_requests_) [[unlikely]]
        domain_.serve_pin_requests();
      domain_.lock_.leave();
    }

   private:
    Domain& domain_;
  };

  // Adds the control lock inside either guard. That lock comes first, so the domain's is let go meanwhile,
  // and other threads may have used the domain by the time that this is made.
  class Escalated {
   public:
    explicit Escalated(Domain& domain) noexcept;

   private:
    std::optional<process::ControlSection> section_;
  };

  static Result<fid_domain*> open(Fabric& fabric, const fi_info& info, void* context);
  Domain(Fabric& fabric, Info info, void* context);

  bool is_current() const noexcept { return process::is_current(epoch_.load(std::memory_order_acquire)); }

  // In a child, rebuilds the domain and its members. Returns zero or a negative error. Hold no lock but
  // the control lock.
  int make_current() noexcept { return is_current() ? 0 : revive(); }

  // The first half of a revival, which cannot fail. Hold the control lock.
  void abandon_inherited() noexcept;

  Fabric& fabric() const noexcept { return *fabric_; }
  const fi_info& info() const noexcept { return *info_; }
  fi_ep_type endpoint_type() const noexcept { return info_->ep_attr->type; }
  bool is_thread_safe() const noexcept { return thread_safe_; }
  MrTable& regions() noexcept { return regions_; }

  // Live state: use these only while the domain is current, or from build().
  verbs::Device& device() const noexcept { return *live_->device; }
  memory::ProtectionDomain& pd() const noexcept { return *live_->pd; }
  memory::Cache& cache() const noexcept { return *live_->cache; }

  // Drives this domain's other endpoints, and those of every domain that any thread may use. Hold no lock.
  void progress_all_but(const Member& closing) noexcept;

  // Runs a slow call inside either guard, with the guard let go, so that other threads and forks go on.
  template <class Call>
  auto unguarded(Call call) noexcept {
    const process::ObjectLock::Released released{lock_};
    return call();
  }

  // Pins the request's missing buffers and finishes it, as the current call ends and with the guard let go.
  void pin_soon(PinRequest& request) noexcept;

 private:
  friend class Member;

  struct Live {
    std::shared_ptr<verbs::Device> device;
    std::unique_ptr<memory::ProtectionDomain> pd;
    std::optional<memory::Cache> cache;
    boost::intrusive::list<PinRequest, boost::intrusive::constant_time_size<false>> pin_requests;
    uint64_t last_ticket = 0;
  };

  [[gnu::cold]] int revive() noexcept;
  Status build();
  [[gnu::cold]] void serve_pin_requests() noexcept;

  // The epoch in which everything was built. It is never zero, which is what a new child reads.
  std::atomic<process::Epoch> epoch_;
  bool thread_safe_;
  bool has_pin_requests_ = false;
  process::ObjectLock lock_{process::Rank::domain, !thread_safe_};
  // The epoch that whatever live state there is belongs to.
  process::Epoch live_epoch_;

  Use<Fabric> fabric_;
  Info info_;
  std::unique_ptr<Live> live_;
  MrTable regions_;
  std::array<boost::intrusive::list<Member>, 3> members_;
};

// Builds a new member and hands it to the application, or destroys it if that fails.
template <class T, class... Args>
Result<typename T::Fid*> open_member(Args&&... args) {
  auto member = std::make_unique<T>(std::forward<Args>(args)...);
  FV_TRY(member->build());
  return member.release();
}

}  // namespace forkverbs::core
