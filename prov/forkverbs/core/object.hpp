// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <rdma/fabric.h>

#include <cstddef>
#include <new>
#include <type_traits>
#include <utility>

#include "base/catching.hpp"
#include "base/log.hpp"
#include "base/result.hpp"

namespace forkverbs::core {

// The base of each object that the application holds. `CStruct` is its libfabric type, such as fid_cq.
template <class CStruct, size_t fid_class>
class Object : public CStruct {
 public:
  using Fid = CStruct;
  static constexpr size_t expected_class = fid_class;

  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;

  // An object that others depend on cannot be closed.
  bool in_use() const noexcept { return users_ != 0; }

 protected:
  Object(fi_ops& operations, void* context) noexcept : CStruct{} {
    this->fid = {.fclass = fid_class, .context = context, .ops = &operations};
  }
  ~Object() = default;

 private:
  template <class>
  friend class Use;

  size_t users_ = 0;
};

// A pointer that keeps its object from being closed. Changed only under the control lock.
template <class T>
class Use {
 public:
  Use() = default;
  explicit Use(T& object) noexcept : object_{&object} { ++object.users_; }
  Use(Use&& other) noexcept : object_{std::exchange(other.object_, nullptr)} {}
  Use& operator=(Use&& other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Use() {
    if (object_ != nullptr) --object_->users_;
  }

  T* get() const noexcept { return object_; }
  T* operator->() const noexcept { return object_; }
  T& operator*() const noexcept { return *object_; }
  explicit operator bool() const noexcept { return object_ != nullptr; }

 private:
  T* object_ = nullptr;
};

// Every fid_xxx begins with its fid, so a pointer to one is a pointer to the other.
template <class T, class Fid>
T& object_of(Fid* handle) noexcept {
  return static_cast<T&>(*reinterpret_cast<typename T::Fid*>(handle));
}

// Null unless the application's `handle` is of T's class.
template <class T>
T* object_if(fid* handle) noexcept {
  return handle != nullptr && handle->fclass == T::expected_class ? &object_of<T>(handle) : nullptr;
}

}  // namespace forkverbs::core
