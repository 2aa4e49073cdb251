// SPDX-License-Identifier: BSD-2-Clause
// The verbs device file.
#pragma once

#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>

#include <algorithm>

#include "test/mlx5/nic/objects.hpp"

namespace connectx {

inline constexpr uint32_t deepest_queue = 32768;
inline constexpr uint32_t deepest_cq = (1U << 22) - 1;
inline constexpr uint32_t most_segments = 30;

// The attributes of one ioctl.
class Ioctl {
 public:
  explicit Ioctl(Caller& caller);

  Caller& caller() const { return caller_; }
  bool is(uint16_t object, uint16_t method) const { return object_ == object && method_ == method; }
  const ib_uverbs_attr* find(uint16_t id) const;

  // Missing bytes read as zero.
  template <class T>
  T input(uint16_t id = UVERBS_ATTR_CORE_IN) const {
    T value{};
    read(id, bytes_of(value));
    return value;
  }
  template <class T>
  void output(const T& value, uint16_t id = UVERBS_ATTR_CORE_OUT) const {
    write(id, const_bytes_of(value));
  }
  void write(uint16_t id, ConstBytes value) const;
  // A new object's handle is returned in the attribute itself.
  void output_handle(uint16_t id, uint64_t handle) const;

 private:
  void read(uint16_t id, Bytes value) const;
  uint64_t address_of(const ib_uverbs_attr& attribute) const;

  Caller& caller_;
  uint16_t object_;
  uint16_t method_;
  std::vector<ib_uverbs_attr> attributes_;
};

// These describe the device, and need no context.
void describe_context(const Ioctl& call, int async_fd);
void query_device(const Ioctl& call, bool is_extended);
void query_port(const Ioctl& call);
void query_gid(const Ioctl& call);
void query_gid_table(const Ioctl& call);
// Creates the files through which rdma-core and UCX find the device.
void write_sysfs(const std::string& root);

std::unique_ptr<DeviceFile> open_verbs_file(Descriptor socket, pid_t opener);

}  // namespace connectx
