// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_errno.h>

#include <functional>
#include <type_traits>
#include <utility>

#include "core/object.hpp"
#include "process/locks.hpp"

namespace forkverbs::core {
namespace detail {

template <class R, class... Args>
R refuse(Args... /*arguments*/) noexcept {
  if constexpr (std::is_pointer_v<R>) {
    return nullptr;
  } else {
    return static_cast<R>(-FI_ENOSYS);
  }
}

struct AnySlot {
  template <class R, class... Args>
  using Slot = R (*)(Args...);

  template <class R, class... Args>
  constexpr operator Slot<R, Args...>() const noexcept {
    return refuse<R, Args...>;
  }
};

template <class Table, size_t... slots>
constexpr Table refusing_table(std::index_sequence<slots...> /*slots*/) noexcept {
  return {sizeof(Table), (static_cast<void>(slots), AnySlot{})...};
}

}  // namespace detail

// An op table whose every slot returns -FI_ENOSYS, however many these headers give it. libfabric calls
// most slots without looking, so each table starts as this one.
template <class Table>
constexpr Table unsupported() noexcept {
  return detail::refusing_table<Table>(std::make_index_sequence<sizeof(Table) / sizeof(void*) - 1>{});
}

template <class Table>
inline constinit Table unsupported_table = unsupported<Table>();

// Makes a C entry point of a member function of T, or of a function that takes a T& first. The types of
// the arguments come from the slot that it is assigned to.
template <class T>
struct Entry {
  // For a call that needs no lock and no live state.
  template <auto method, class R, class Fid, class... Args>
  static R plain(Fid* handle, Args... args) noexcept {
    return std::invoke(method, object_of<T>(handle), args...);
  }

  // For a call that sleeps. The thread can be cancelled there, so nothing on the way is noexcept.
  template <auto method, class R, class Fid, class... Args>
  static R cancellable(Fid* handle, Args... args) {
    return std::invoke(method, object_of<T>(handle), args...);
  }

  // Under the control lock. May throw std::bad_alloc, and may return a Status.
  template <auto method, class R, class Fid, class... Args>
  static R control(Fid* handle, Args... args) noexcept {
    const process::ControlSection section;
    return call<method, R>(object_of<T>(handle), args...);
  }

  static int close(fid* handle) noexcept {
    const process::ControlSection section;
    T& self = object_of<T>(handle);
    if (self.in_use()) return -FI_EBUSY;
    delete &self;
    return 0;
  }

  template <auto method, class R, class... Args>
  static R call(T& self, Args... args) noexcept {
    return catching([&]() -> R {
      if constexpr (std::is_same_v<std::invoke_result_t<decltype(method), T&, Args...>, Status>) {
        return to_code(std::invoke(method, self, args...));
      } else {
        return std::invoke(method, self, args...);
      }
    });
  }
};

}  // namespace forkverbs::core
