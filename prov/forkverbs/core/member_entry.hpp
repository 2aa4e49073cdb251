// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "core/domain.hpp"
#include "core/op_table.hpp"

namespace forkverbs::core {

// Entry points for an object that belongs to a domain. Each first checks for a fork, before any lock.
template <class T, class Guard = Locked>
struct MemberEntry {
  // For the data path. The method neither throws nor makes an ObjectLock.
  template <auto method, class R, class Fid, class... Args>
  [[gnu::hot]] static R data(Fid* handle, Args... args) noexcept {
    T& self = object_of<T>(handle);
    if (!self.domain().is_current() || !Guard::try_enter(self)) [[unlikely]]
      return around_fork<method, R>(handle, args...);
    const Guard guard{self, std::adopt_lock};
    // A direct call, unlike std::invoke, lets the method ask to be inlined.
    if constexpr (std::is_member_function_pointer_v<decltype(method)>) {
      return (self.*method)(args...);
    } else {
      return method(self, args...);
    }
  }

  // For a call that sleeps, and so takes its lock itself. The thread can be cancelled in it.
  template <auto method, class R, class Fid, class... Args>
  static R blocking(Fid* handle, Args... args) {
    T& self = object_of<T>(handle);
    if (const int error = self.domain().make_current(); error != 0) return error;
    return std::invoke(method, self, args...);
  }

  // Under the control lock, and all of the domain's. May throw std::bad_alloc, and may return a Status.
  template <auto method, class R, class Fid, class... Args>
  static R control(Fid* handle, Args... args) noexcept {
    const process::ControlSection section;
    T& self = object_of<T>(handle);
    if (const int error = self.domain().make_current(); error != 0) return error;
    const Domain::AllLocked guard{self.domain()};
    return Entry<T>::template call<method, R>(self, args...);
  }

  // Revives nothing. In a child, the destructor finds the live state already abandoned.
  static int close(fid* handle) noexcept {
    const process::ControlSection section;
    Domain& domain = object_of<T>(handle).domain();
    domain.abandon_inherited();
    const Domain::AllLocked guard{domain};
    return Entry<T>::close(handle);
  }

 private:
  // A child revives the domain first. In a parent, taking the lock waits for the fork that is under way.
  template <auto method, class R, class Fid, class... Args>
  [[gnu::cold, gnu::noinline]] static R around_fork(Fid* handle, Args... args) noexcept {
    if (const int error = object_of<T>(handle).domain().make_current(); error != 0) return error;
    return MemberEntry<T>::template data<method, R>(handle, args...);
  }
};

// The table that suits the domain's threading model.
template <class Table>
Table* table_for(const Domain& domain, Table& locked, Table& unlocked) noexcept {
  return domain.is_thread_safe() ? &locked : &unlocked;
}

}  // namespace forkverbs::core
