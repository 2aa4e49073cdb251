// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <vector>

#include "core/fabric.hpp"
#include "core/wait_object.hpp"
#include "process/per_process.hpp"

namespace forkverbs::core {

// One wait object for several CQs, counters and EQs.
class WaitSet final : public Object<fid_wait, FI_CLASS_WAIT>, public Waitable {
 public:
  // An object's place in the set that its attributes name, if they name one.
  class Membership {
   public:
    explicit Membership(Waitable& member) noexcept : member_{member} {}
    Membership(const Membership&) = delete;
    Membership& operator=(const Membership&) = delete;
    ~Membership();

    // Call it once the member's descriptor exists. May throw std::bad_alloc.
    Status join(fi_wait_obj kind, fid_wait* set);

   private:
    Waitable& member_;
    Use<WaitSet> set_;
  };

  static Result<fid_wait*> open(Fabric& fabric, const fi_wait_attr& attributes);
  WaitSet(Fabric& fabric, fi_wait_obj kind) noexcept;

  int try_wait() noexcept override;
  int wait_fd() const noexcept override { return wait_.fd(); }
  int wait(int timeout_ms);
  int control(int command, void* argument) noexcept;

 private:
  Status make_current() noexcept;

  Use<Fabric> fabric_;
  WaitObject wait_;
  process::Epoch epoch_ = 0;
  std::vector<Waitable*> members_;
};

// Null for a handle that cannot be waited on.
Waitable* waitable_of(fid* handle) noexcept;

}  // namespace forkverbs::core
