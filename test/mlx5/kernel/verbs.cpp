// SPDX-License-Identifier: BSD-2-Clause
// The commands that create, change and destroy a context's objects. As in the kernel, any process that has
// the file may give them.
#include "test/mlx5/kernel/verbs.hpp"

#include <rdma/mlx5-abi.h>
#include <rdma/mlx5_user_ioctl_cmds.h>

#include <bit>
#include <cstring>

#include "test/mlx5/nic/queue_pair.hpp"

namespace connectx {
namespace {

constexpr uint32_t extended = IB_USER_VERBS_CMD_FLAG_EXTENDED;

// The options of enhanced connection establishment that the device has. They change nothing.
uint32_t ece_options() {
  return port.is_roce() ? 0x30000002 : 0;
}

// The older form of a command is the extended one's beginning, after the address of its response.
template <class Command>
Command either_form(const Ioctl& call, bool is_extended) {
  if (is_extended) return call.input<Command>();
  const auto words = call.input<std::array<uint64_t, 1 + sizeof(Command) / sizeof(uint64_t)>>();
  Command command;
  std::memcpy(&command, &words[1], sizeof command);
  return command;
}

CompletionQueue::Ring pin_ring(Caller& caller, uint64_t address, uint32_t wanted, uint32_t entry_size) {
  require(wanted != 0 && wanted <= deepest_cq && (entry_size == 64 || entry_size == 128), EINVAL);
  const uint32_t entries = std::bit_ceil(wanted + 1);
  return {caller.pin(address, uint64_t{entries} * entry_size, true), entries, entry_size};
}

class VerbsFile : public DeviceFile {
 public:
  using DeviceFile::DeviceFile;

  void serve(Caller& caller) override {
    const Ioctl call{caller};
    if (call.is(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE)) return run_command(call);
    if (call.is(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY)) return query_gid(call);
    if (call.is(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE)) return query_gid_table(call);
    if (call.is(MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_ALLOC)) return alloc_uar(call);
    // After this error, the library uses the older form of the command.
    require(call.is(MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_DESTROY), EPROTONOSUPPORT);
    const ib_uverbs_attr* handle = call.find(MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE);
    require(handle != nullptr, EINVAL);
    context().uars.erase(remove<Uar>(call, static_cast<uint32_t>(handle->data)).get());
  }

 private:
  void run_command(const Ioctl& call) {
    const auto command = static_cast<uint32_t>(call.input<uint64_t>(UVERBS_ATTR_WRITE_CMD));
    const bool is_extended = (command & extended) != 0;
    switch (command & ~extended) {
      case IB_USER_VERBS_CMD_GET_CONTEXT: return get_context(call);
      case IB_USER_VERBS_CMD_QUERY_DEVICE: return query_device(call, is_extended);
      case IB_USER_VERBS_CMD_QUERY_PORT: return query_port(call);
      case IB_USER_VERBS_CMD_ALLOC_PD: return alloc_pd(call);
      case IB_USER_VERBS_CMD_REG_MR: return reg_mr(call);
      case IB_USER_VERBS_CMD_ALLOC_MW: return alloc_mw(call);
      case IB_USER_VERBS_CMD_CREATE_AH: return create_ah(call);
      case IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL: return create_comp_channel(call);
      case IB_USER_VERBS_CMD_CREATE_CQ: return create_cq(call, is_extended);
      case IB_USER_VERBS_CMD_RESIZE_CQ: return resize_cq(call);
      case IB_USER_VERBS_CMD_CREATE_SRQ: return create_srq(call);
      case IB_USER_VERBS_CMD_MODIFY_SRQ: return modify_srq(call);
      case IB_USER_VERBS_CMD_QUERY_SRQ: return query_srq(call);
      case IB_USER_VERBS_CMD_CREATE_QP: return create_qp(call, is_extended);
      case IB_USER_VERBS_CMD_MODIFY_QP: return modify_qp(call);
      case IB_USER_VERBS_CMD_QUERY_QP: return query_qp(call);
      case IB_USER_VERBS_CMD_DEALLOC_PD: return destroy<ProtectionDomain>(call);
      case IB_USER_VERBS_CMD_DEREG_MR: return destroy<MemoryRegion>(call);
      case IB_USER_VERBS_CMD_DEALLOC_MW: return destroy<MemoryWindow>(call);
      case IB_USER_VERBS_CMD_DESTROY_AH: return destroy<AddressHandle>(call);
      case IB_USER_VERBS_CMD_DESTROY_CQ: return destroy_cq(call);
      case IB_USER_VERBS_CMD_DESTROY_SRQ: return destroy_queue<SharedReceiveQueue>(call);
      case IB_USER_VERBS_CMD_DESTROY_QP: return destroy_queue<QueuePair>(call);
      default: throw Refusal{EOPNOTSUPP};
    }
  }

  Context& context() {
    require(context_.has_value(), EINVAL);
    return *context_;
  }

  uint32_t add(const Ioctl& call, const char* kind, std::shared_ptr<Object> object, uint64_t buffer = 0,
               uint64_t doorbell = 0) {
    object->traced.emplace(kind, call.caller().pid(), context().serial(), buffer, doorbell);
    const uint32_t handle = handles_.take();
    objects_[handle] = std::move(object);
    return handle;
  }

  template <class T>
  std::shared_ptr<T> get(uint32_t handle, int error = EINVAL) const {
    const auto found = objects_.find(handle);
    require(found != objects_.end(), error);
    auto object = std::dynamic_pointer_cast<T>(found->second);
    require(object != nullptr, EINVAL);
    return object;
  }

  template <class T>
  std::shared_ptr<T> remove(const Ioctl& call, uint32_t handle) {
    auto object = get<T>(handle, ENOENT);
    require(object.use_count() == 2, EBUSY);
    object->traced->set_destroyer(call.caller().pid());
    objects_.erase(handle);
    handles_.give_back(handle);
    return object;
  }

  template <class T>
  void destroy(const Ioctl& call) {
    remove<T>(call, call.input<uint32_t>());
  }

  // Queue pairs and SRQs are destroyed by commands of one layout.
  template <class T>
  void destroy_queue(const Ioctl& call) {
    const auto queue = remove<T>(call, call.input<ib_uverbs_destroy_qp>().qp_handle);
    call.output(ib_uverbs_destroy_qp_resp{queue->settle_events()});
  }

  void destroy_cq(const Ioctl& call) {
    const auto cq = remove<CompletionQueue>(call, call.input<ib_uverbs_destroy_cq>().cq_handle);
    call.output(ib_uverbs_destroy_cq_resp{cq->settle_notifications(), cq->settle_events()});
  }

  void get_context(const Ioctl& call) {
    require(!context_, EINVAL);
    // The library tries again without DEVX.
    const auto request = call.input<mlx5_ib_alloc_ucontext_req_v2>(UVERBS_ATTR_UHW_IN);
    require((request.flags & MLX5_IB_ALLOC_UCTX_DEVX) == 0, EOPNOTSUPP);
    context_.emplace(call.caller().pid(), call.caller().open_event_file());
    describe_context(call, context_->events().number());
  }

  void alloc_uar(const Ioctl& call) {
    const auto uar = std::make_shared<Uar>();
    const auto page_size = static_cast<uint32_t>(getpagesize());
    const uint32_t handle = add(call, "uar", uar);
    context().uars.insert(uar.get());
    call.output_handle(MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE, handle);
    call.output(uint64_t{uar->page()} * page_size, MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET);
    call.output(page_size, MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH);
    call.output(uar->page(), MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID);
  }

  void alloc_pd(const Ioctl& call) {
    const auto pd = std::make_shared<ProtectionDomain>();
    call.output(ib_uverbs_alloc_pd_resp{add(call, "pd", pd)});
    call.output(mlx5_ib_alloc_pd_resp{pd->traced->serial()}, UVERBS_ATTR_UHW_OUT);
  }

  void reg_mr(const Ioctl& call) {
    const auto asked = call.input<ib_uverbs_reg_mr>();
    const auto wants = [flags = asked.access_flags](uint32_t rights) { return (flags & rights) != 0; };
    require((asked.start ^ asked.hca_va) % static_cast<uint64_t>(getpagesize()) == 0, EINVAL);
    require(!wants(IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) || wants(IBV_ACCESS_LOCAL_WRITE),
            EINVAL);
    require(!wants(IBV_ACCESS_ON_DEMAND), EOPNOTSUPP);
    auto pd = get<ProtectionDomain>(asked.pd_handle);
    auto pages =
        call.caller().pin(asked.start, asked.length, wants(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND));
    const auto mr = std::make_shared<MemoryRegion>(pd, pages, asked.hca_va, asked.access_flags);
    call.output(ib_uverbs_reg_mr_resp{add(call, "mr", mr, asked.start), mr->key(), mr->key()});
  }

  void alloc_mw(const Ioctl& call) {
    const auto asked = call.input<ib_uverbs_alloc_mw>();
    require(asked.mw_type == IBV_MW_TYPE_1 || asked.mw_type == IBV_MW_TYPE_2, EINVAL);
    const auto window = std::make_shared<MemoryWindow>(get<ProtectionDomain>(asked.pd_handle),
                                                       asked.mw_type == IBV_MW_TYPE_2);
    call.output(ib_uverbs_alloc_mw_resp{add(call, "mw", window), window->key()});
  }

  // libmlx5 asks only on RoCE, where it needs the neighbour's MAC address.
  void create_ah(const Ioctl& call) {
    const auto asked = call.input<ib_uverbs_create_ah>();
    require(asked.attr.grh.sgid_index < port.gids.size(), EINVAL);
    require(port.index_of(std::to_array(asked.attr.grh.dgid)).has_value(), ETIMEDOUT);
    const auto handle = std::make_shared<AddressHandle>();
    handle->pd = get<ProtectionDomain>(asked.pd_handle);
    mlx5_ib_create_ah_resp driver{sizeof driver};
    std::ranges::copy(mac_address, driver.dmac);
    call.output(driver, UVERBS_ATTR_UHW_OUT);
    call.output(ib_uverbs_create_ah_resp{add(call, "ah", handle)});
  }

  void create_comp_channel(const Ioctl& call) {
    auto channel = call.caller().open_event_file();
    std::erase_if(channels_, [](const auto& each) { return each->is_closed(); });
    call.output(ib_uverbs_create_comp_channel_resp{static_cast<uint32_t>(channel->number())});
    channels_.push_back(std::move(channel));
  }

  std::shared_ptr<EventFile> channel_at(pid_t process, int fd) const {
    if (fd < 0) return nullptr;
    const auto found =
        std::ranges::find_if(channels_, [&](const auto& each) { return each->is_at(process, fd); });
    require(found != channels_.end(), EBADF);
    return *found;
  }

  void create_cq(const Ioctl& call, bool is_extended) {
    const auto asked = either_form<ib_uverbs_ex_create_cq>(call, is_extended);
    const auto driver = call.input<mlx5_ib_create_cq>(UVERBS_ATTR_UHW_IN);
    require(asked.comp_vector == 0, EINVAL);
    const auto ring = pin_ring(call.caller(), driver.buf_addr, asked.cqe, driver.cqe_size);
    const auto cq = std::make_shared<CompletionQueue>(context(), asked.user_handle, ring,
                                                      context().find_record(call.caller(), driver.db_addr),
                                                      channel_at(call.caller().pid(), asked.comp_channel),
                                                      (asked.flags & IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN) != 0);
    const uint32_t handle = add(call, "cq", cq, driver.buf_addr, driver.db_addr);
    call.output(mlx5_ib_create_cq_resp{cq->traced->serial()}, UVERBS_ATTR_UHW_OUT);
    call.output(
        ib_uverbs_ex_create_cq_resp{{handle, ring.entries - 1}, 0, sizeof(ib_uverbs_ex_create_cq_resp)});
  }

  void resize_cq(const Ioctl& call) {
    const auto asked = call.input<ib_uverbs_resize_cq>();
    const auto driver = call.input<mlx5_ib_resize_cq>(UVERBS_ATTR_UHW_IN);
    const auto cq = get<CompletionQueue>(asked.cq_handle);
    const auto ring = pin_ring(call.caller(), driver.buf_addr, asked.cqe, driver.cqe_size);
    cq->resize(ring);
    trace("resize-cq object=%u entries=%u", cq->traced->serial(), ring.entries - 1);
    call.output(ib_uverbs_resize_cq_resp{ring.entries - 1});
  }

  void create_srq(const Ioctl& call) {
    const auto asked = call.input<ib_uverbs_create_srq>();
    const auto driver = call.input<mlx5_ib_create_srq>(UVERBS_ATTR_UHW_IN);
    require(asked.max_wr < deepest_queue && asked.max_sge <= most_segments + 1, EINVAL);
    const uint32_t stride = std::bit_ceil(16 + 16 * std::max(asked.max_sge, 1U));
    const auto pages =
        call.caller().pin(driver.buf_addr, uint64_t{std::bit_ceil(asked.max_wr + 1)} * stride, true);
    const auto srq = std::make_shared<SharedReceiveQueue>(
        context(), asked.user_handle, get<ProtectionDomain>(asked.pd_handle), pages, stride,
        context().find_record(call.caller(), driver.db_addr));
    const uint32_t handle = add(call, "srq", srq, driver.buf_addr, driver.db_addr);
    call.output(mlx5_ib_create_srq_resp{srq->traced->serial()}, UVERBS_ATTR_UHW_OUT);
    call.output(ib_uverbs_create_srq_resp{handle, srq->entries() - 1, srq->segments()});
  }

  void modify_srq(const Ioctl& call) const {
    const auto asked = call.input<ib_uverbs_modify_srq>();
    const auto srq = get<SharedReceiveQueue>(asked.srq_handle);
    require(asked.attr_mask == IBV_SRQ_LIMIT && asked.srq_limit < srq->entries(), EINVAL);
    srq->limit = asked.srq_limit;
  }

  void query_srq(const Ioctl& call) const {
    const auto srq = get<SharedReceiveQueue>(call.input<ib_uverbs_query_srq>().srq_handle);
    call.output(ib_uverbs_query_srq_resp{srq->entries() - 1, srq->segments(), srq->limit});
  }

  void create_qp(const Ioctl& call, bool is_extended) {
    const auto asked = either_form<ib_uverbs_ex_create_qp>(call, is_extended);
    const auto driver = call.input<mlx5_ib_create_qp>(UVERBS_ATTR_UHW_IN);
    require((asked.qp_type == IBV_QPT_RC || asked.qp_type == IBV_QPT_UD) && asked.create_flags == 0,
            EOPNOTSUPP);
    require(driver.sq_wqe_count <= deepest_queue && driver.rq_wqe_count <= deepest_queue &&
                driver.rq_wqe_shift < 16,
            EINVAL);
    const uint32_t stride = 1U << driver.rq_wqe_shift;
    const uint64_t size =
        uint64_t{driver.rq_wqe_count} * stride + uint64_t{driver.sq_wqe_count} * MLX5_SEND_WQE_BB;
    const auto qp = std::make_shared<QueuePair>(
        context(), asked.user_handle,
        QueuePair::Parts{
            static_cast<ibv_qp_type>(asked.qp_type), get<ProtectionDomain>(asked.pd_handle),
            get<CompletionQueue>(asked.send_cq_handle), get<CompletionQueue>(asked.recv_cq_handle),
            asked.is_srq != 0 ? get<SharedReceiveQueue>(asked.srq_handle) : nullptr,
            size != 0 ? call.caller().pin(driver.buf_addr, size, true) : nullptr,
            context().find_record(call.caller(), driver.db_addr), driver.sq_wqe_count, driver.rq_wqe_count,
            stride, driver.uidx, (driver.flags & MLX5_QP_FLAG_SCATTER_CQE) != 0});
    const uint32_t handle = add(call, "qp", qp, driver.buf_addr, driver.db_addr);
    call.output(mlx5_ib_create_qp_resp{.ece_options = ece_options()}, UVERBS_ATTR_UHW_OUT);
    call.output(ib_uverbs_ex_create_qp_resp{{handle, qp->number(), asked.max_send_wr, asked.max_recv_wr,
                                             asked.max_send_sge, asked.max_recv_sge, asked.max_inline_data},
                                            0,
                                            sizeof(ib_uverbs_ex_create_qp_resp)});
  }

  void modify_qp(const Ioctl& call) const {
    const auto asked = call.input<ib_uverbs_modify_qp>();
    const uint32_t ece = call.input<mlx5_ib_modify_qp>(UVERBS_ATTR_UHW_IN).ece_options;
    const auto qp = get<QueuePair>(asked.qp_handle);
    qp->modify(asked);
    const ib_uverbs_modify_qp& now = qp->attributes();
    trace(
        "modify-qp pid=%d qp=%u state=%u peer=%u sl=%u traffic-class=%u ece=%#x timeout=%u retry=%u "
        "rnr-retry=%u rnr-timer=%u",
        call.caller().pid(), qp->number(), now.qp_state, now.dest_qp_num, now.dest.sl, now.dest.traffic_class,
        ece, now.timeout, now.retry_cnt, now.rnr_retry, now.min_rnr_timer);
    call.output(mlx5_ib_modify_qp_resp{sizeof(mlx5_ib_modify_qp_resp), 0, ece & ece_options()},
                UVERBS_ATTR_UHW_OUT);
  }

  void query_qp(const Ioctl& call) const {
    const ib_uverbs_modify_qp& now = get<QueuePair>(call.input<ib_uverbs_query_qp>().qp_handle)->attributes();
    call.output(ib_uverbs_query_qp_resp{.dest = now.dest,
                                        .qkey = now.qkey,
                                        .rq_psn = now.rq_psn,
                                        .sq_psn = now.sq_psn,
                                        .dest_qp_num = now.dest_qp_num,
                                        .qp_access_flags = now.qp_access_flags,
                                        .qp_state = now.qp_state,
                                        .cur_qp_state = now.qp_state,
                                        .path_mtu = now.path_mtu,
                                        .max_rd_atomic = now.max_rd_atomic,
                                        .max_dest_rd_atomic = now.max_dest_rd_atomic,
                                        .min_rnr_timer = now.min_rnr_timer,
                                        .port_num = now.port_num,
                                        .timeout = now.timeout,
                                        .retry_cnt = now.retry_cnt,
                                        .rnr_retry = now.rnr_retry});
  }

  // The objects refer to the context, so they are destroyed first.
  std::optional<Context> context_;
  std::vector<std::shared_ptr<EventFile>> channels_;
  Numbers handles_{0};
  std::map<uint32_t, std::shared_ptr<Object>> objects_;
};

}  // namespace

std::unique_ptr<DeviceFile> open_verbs_file(Descriptor socket, pid_t opener) {
  return std::make_unique<VerbsFile>(std::move(socket), opener);
}

}  // namespace connectx
