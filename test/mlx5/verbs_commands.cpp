// SPDX-License-Identifier: BSD-2-Clause
// The verbs ioctl. A real kernel refuses the older write() interface to a forked child, so that one would
// hide what a child's calls do.
#include <endian.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/mlx5-abi.h>
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "test/mlx5/kernel.hpp"

namespace simulated_kernel {
namespace {

constexpr uint32_t deepest_queue = 32768;
constexpr uint32_t plenty = 1U << 17;

// The attributes of one ioctl.
class Call {
 public:
  Call(uint32_t context, ib_uverbs_ioctl_hdr& header)
      : context_(context), attributes_(header.attrs, header.num_attrs) {}

  uint32_t context() const { return context_; }

  ib_uverbs_attr* find(uint16_t id) const {
    const auto found = std::ranges::find(attributes_, id, &ib_uverbs_attr::attr_id);
    return found == attributes_.end() ? nullptr : &*found;
  }

  // Short inputs are held in the attribute itself. Missing bytes read as zero.
  template <class T>
  T input(uint16_t id = UVERBS_ATTR_CORE_IN) const {
    T value{};
    const ib_uverbs_attr* attribute = find(id);
    if (attribute == nullptr) return value;
    const bool is_inline = attribute->len <= sizeof attribute->data;
    const void* source = is_inline ? &attribute->data : reinterpret_cast<const void*>(attribute->data);
    std::memcpy(&value, source, std::min<size_t>(attribute->len, sizeof value));
    return value;
  }

  template <class T>
  int output(const T& value, uint16_t id = UVERBS_ATTR_CORE_OUT) const {
    ib_uverbs_attr* attribute = find(id);
    if (attribute == nullptr) return 0;
    void* target = reinterpret_cast<void*>(attribute->data);
    std::memset(target, 0, attribute->len);
    std::memcpy(target, &value, std::min<size_t>(attribute->len, sizeof value));
    attribute->flags |= UVERBS_ATTR_F_VALID_OUTPUT;
    return 0;
  }

  template <class Core, class Driver>
  int reply(const Core& core, const Driver& driver) const {
    output(driver, UVERBS_ATTR_UHW_OUT);
    return output(core);
  }

  template <class DriverInput>
  int create_queue(Kind kind, uint32_t& handle) const {
    const auto driver = input<DriverInput>(UVERBS_ATTR_UHW_IN);
    return create(kind, context_, handle, driver.buf_addr, driver.db_addr);
  }

 private:
  uint32_t context_;
  std::span<ib_uverbs_attr> attributes_;
};

int get_context(const Call& call) {
  // The library tries again without DEVX.
  const auto request = call.input<mlx5_ib_alloc_ucontext_req_v2>(UVERBS_ATTR_UHW_IN);
  if ((request.flags & MLX5_IB_ALLOC_UCTX_DEVX) != 0) return EOPNOTSUPP;
  const int events = eventfd(0, EFD_CLOEXEC);
  if (events < 0) return errno;

  // With no static BlueFlame registers, the library allocates UARs as it needs them.
  mlx5_ib_alloc_ucontext_resp driver{};
  driver.qp_tab_size = plenty;
  driver.bf_reg_size = 512;
  driver.cache_line_size = 64;
  driver.max_sq_desc_sz = 1024;
  driver.max_rq_desc_sz = 512;
  driver.max_send_wqebb = driver.max_recv_wr = driver.max_srq_recv_wr = deepest_queue;
  driver.num_ports = 1;
  driver.cqe_version = 1;
  driver.log_uar_size = 12;
  driver.num_uars_per_page = 1;
  return call.reply(
      ib_uverbs_get_context_resp{.async_fd = static_cast<uint32_t>(events), .num_comp_vectors = 1}, driver);
}

int query_device(const Call& call) {
  // This is how the library learns that commands can go through the ioctl.
  if (call.find(UVERBS_ATTR_CORE_OUT) == nullptr) return ENOSPC;
  ib_uverbs_query_device_resp device{};
  device.node_guid = device.sys_image_guid = htobe64(node_guid);
  device.vendor_id = 0x2c9;
  device.phys_port_cnt = 1;
  device.max_mr_size = ~uint64_t{0};
  device.max_qp = device.max_cq = device.max_cqe = device.max_mr = device.max_pd = device.max_srq = plenty;
  device.max_qp_wr = deepest_queue;
  device.max_srq_wr = deepest_queue - 1;
  device.max_sge = device.max_sge_rd = device.max_srq_sge = 30;
  device.max_qp_rd_atom = device.max_qp_init_rd_atom = 16;
  return call.output(device);
}

int query_port(const Call& call) {
  constexpr uint8_t active = 4;
  constexpr uint8_t mtu_4096 = 5;
  constexpr uint8_t infiniband = 1;
  ib_uverbs_query_port_resp port{};
  port.state = active;
  port.max_mtu = port.active_mtu = mtu_4096;
  port.link_layer = infiniband;
  port.lid = port.gid_tbl_len = port.pkey_tbl_len = 1;
  port.max_msg_sz = 1U << 30;
  return call.output(port);
}

int alloc_pd(const Call& call) {
  uint32_t handle = 0;
  if (const int error = create(Kind::pd, call.context(), handle)) return error;
  return call.reply(ib_uverbs_alloc_pd_resp{.pd_handle = handle}, mlx5_ib_alloc_pd_resp{.pdn = handle});
}

int reg_mr(const Call& call) {
  uint32_t handle = 0;
  if (const int error = create(Kind::mr, call.context(), handle, call.input<ib_uverbs_reg_mr>().start))
    return error;
  return call.output(ib_uverbs_reg_mr_resp{.mr_handle = handle, .lkey = handle, .rkey = handle});
}

int create_comp_channel(const Call& call) {
  const int fd = eventfd(0, EFD_CLOEXEC);
  return fd < 0 ? errno : call.output(ib_uverbs_create_comp_channel_resp{.fd = static_cast<uint32_t>(fd)});
}

int create_cq(const Call& call) {
  uint32_t handle = 0;
  if (const int error = call.create_queue<mlx5_ib_create_cq>(Kind::cq, handle)) return error;
  return call.reply(
      ib_uverbs_create_cq_resp{.cq_handle = handle, .cqe = call.input<ib_uverbs_create_cq>().cqe},
      mlx5_ib_create_cq_resp{.cqn = handle});
}

int create_srq(const Call& call) {
  uint32_t handle = 0;
  if (const int error = call.create_queue<mlx5_ib_create_srq>(Kind::srq, handle)) return error;
  const auto asked = call.input<ib_uverbs_create_srq>();
  return call.reply(
      ib_uverbs_create_srq_resp{.srq_handle = handle, .max_wr = asked.max_wr, .max_sge = asked.max_sge},
      mlx5_ib_create_srq_resp{.srqn = handle});
}

int create_qp(const Call& call) {
  uint32_t handle = 0;
  if (const int error = call.create_queue<mlx5_ib_create_qp>(Kind::qp, handle)) return error;
  const auto asked = call.input<ib_uverbs_create_qp>();
  return call.reply(ib_uverbs_create_qp_resp{handle, handle, asked.max_send_wr, asked.max_recv_wr,
                                             asked.max_send_sge, asked.max_recv_sge, asked.max_inline_data},
                    mlx5_ib_create_qp_resp{});
}

// The three kinds of queue are destroyed by requests of one layout.
int destroy_queue(const Call& call, Kind kind) {
  call.output(uint64_t{0});
  return destroy(kind, call.context(), call.input<ib_uverbs_destroy_cq>().cq_handle);
}

int invoke_write(const Call& call) {
  switch (call.input<uint64_t>(UVERBS_ATTR_WRITE_CMD)) {
    case IB_USER_VERBS_CMD_GET_CONTEXT: return get_context(call);
    case IB_USER_VERBS_CMD_QUERY_DEVICE: return query_device(call);
    case IB_USER_VERBS_CMD_QUERY_PORT: return query_port(call);
    case IB_USER_VERBS_CMD_ALLOC_PD: return alloc_pd(call);
    case IB_USER_VERBS_CMD_REG_MR: return reg_mr(call);
    case IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL: return create_comp_channel(call);
    case IB_USER_VERBS_CMD_CREATE_CQ: return create_cq(call);
    case IB_USER_VERBS_CMD_CREATE_SRQ: return create_srq(call);
    case IB_USER_VERBS_CMD_CREATE_QP: return create_qp(call);
    case IB_USER_VERBS_CMD_MODIFY_QP: return 0;
    case IB_USER_VERBS_CMD_DEALLOC_PD: return destroy(Kind::pd, call.context(), call.input<uint32_t>());
    case IB_USER_VERBS_CMD_DEREG_MR: return destroy(Kind::mr, call.context(), call.input<uint32_t>());
    case IB_USER_VERBS_CMD_DESTROY_CQ: return destroy_queue(call, Kind::cq);
    case IB_USER_VERBS_CMD_DESTROY_SRQ: return destroy_queue(call, Kind::srq);
    case IB_USER_VERBS_CMD_DESTROY_QP: return destroy_queue(call, Kind::qp);
    default: return EOPNOTSUPP;
  }
}

int alloc_uar(const Call& call) {
  uint32_t handle = 0;
  if (const int error = create(Kind::uar, call.context(), handle)) return error;
  call.find(MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE)->data = handle;
  call.output(uint64_t{0}, MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET);
  call.output(static_cast<uint32_t>(sysconf(_SC_PAGESIZE)), MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH);
  return call.output(handle, MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID);
}

}  // namespace

int verbs_ioctl(uint32_t context, void* request) {
  auto& header = *static_cast<ib_uverbs_ioctl_hdr*>(request);
  const Call call(context, header);
  const auto is = [&](int object, int method) {
    return header.object_id == object && header.method_id == method;
  };
  if (is(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE)) return invoke_write(call);
  if (is(MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_ALLOC)) return alloc_uar(call);
  if (is(MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_DESTROY)) {
    return destroy(Kind::uar, context, call.find(MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE)->data);
  }
  // The library then uses the older form of the command, or sysfs.
  return EPROTONOSUPPORT;
}

}  // namespace simulated_kernel
