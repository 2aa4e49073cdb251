// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <vector>

#include "core/domain.hpp"
#include "core/wait_set.hpp"

namespace forkverbs::core {

// Something whose progress yields completions. Both calls run under the domain's guard.
class Source {
 public:
  virtual ~Source() = default;

  virtual void progress() noexcept = 0;

  // Does all the work there is, and sees that the descriptors it had watched wake for any more.
  virtual void prepare_to_sleep() noexcept = 0;
};

// What a CQ and a counter share: reading one drives its sources, and an application can sleep on it.
class Pollable : public Member, public Waitable {
 public:
  // Attaching a source twice is harmless. May throw std::bad_alloc.
  void attach(Source& source);
  void detach(Source& source) noexcept;

  // A source's build() has its descriptors watched, since a child starts with none.
  Status watch(int fd) noexcept { return wait_.watch(fd); }
  void unwatch(int fd) noexcept { wait_.unwatch(fd); }
  bool can_sleep() const noexcept { return wait_.has_fd(); }

  // Drives the sources, and says whether the application has something to read.
  bool poll() noexcept;

  int try_wait() noexcept override;
  int wait_fd() const noexcept override { return wait_.fd(); }
  Status build() override { return wait_.build(); }
  Status join_wait_set(fid_wait* set) { return membership_.join(wait_.kind(), set); }
  int control(int command, void* argument) noexcept { return wait_.control(command, argument); }

 protected:
  Pollable(Domain& domain, fi_wait_obj kind) noexcept : Member{domain, Stage::queue}, wait_{kind} {}

  virtual bool has_news() noexcept = 0;

  // With the sources' final type as `S`, no call is virtual.
  template <class S = Source>
  void progress() noexcept {
    for (Source* source : sources_) static_cast<S*>(source)->progress();
  }

  // Call it under the domain's lock, look for news once more, and only then sleep.
  void prepare_to_sleep() noexcept;

  // A system call only if someone may be asleep.
  void wake_sleepers() noexcept {
    if (may_be_asleep_) [[unlikely]] {
      may_be_asleep_ = false;
      wait_.wake();
    }
  }

  WaitObject& wait_object() noexcept { return wait_; }
  const std::vector<Source*>& sources() const noexcept { return sources_; }

 private:
  std::vector<Source*> sources_;
  bool may_be_asleep_ = false;
  WaitObject wait_;
  WaitSet::Membership membership_{*this};
};

}  // namespace forkverbs::core
