// SPDX-License-Identifier: BSD-2-Clause
#include "test/mlx5/checks/rig.hpp"

#include <poll.h>
#include <unistd.h>

#include <fstream>

#include "fabtests/common/deadline.hpp"
#include "test/mlx5/protocol.hpp"

namespace connectx_checks {
namespace {

using fabtests::check;
using fabtests::require;

constexpr int patience_ms = 10'000;
constexpr uint32_t qkey = 0x1111;

std::string model_file(const char* name) {
  const char* folder = std::getenv(connectx::folder_variable);
  require(folder != nullptr, "this program is not running on the model");
  return std::string{folder} + "/" + name;
}

ibv_context* open_device() {
  ibv_device** devices = ibv_get_device_list(nullptr);
  require(devices != nullptr && devices[0] != nullptr, "there is no device");
  ibv_context* context = ibv_open_device(devices[0]);
  ibv_free_device_list(devices);
  return context;
}

}  // namespace

void inject(const std::string& action) {
  const size_t before = traced("inject " + action);
  std::ofstream{model_file("control")} << action << '\n';
  for (fabtests::Deadline deadline; traced("inject " + action) == before;) deadline.pause("the model to act");
}

size_t traced(const std::string& text) {
  std::ifstream trace{model_file("trace")};
  size_t count = 0;
  for (std::string line; std::getline(trace, line);) count += line.find(text) != std::string::npos ? 1 : 0;
  return count;
}

bool is_readable(int fd, int timeout_ms) {
  pollfd file{fd, POLLIN};
  return poll(&file, 1, timeout_ms) == 1;
}

Side::Side(const Settings& settings)
    : context(own(open_device(), ibv_close_device)),
      pd(own(ibv_alloc_pd(context.get()), ibv_dealloc_pd)),
      mr(own(ibv_reg_mr(pd.get(), memory.data(), memory.size(), all_rights), ibv_dereg_mr)),
      channel(own(ibv_create_comp_channel(context.get()), ibv_destroy_comp_channel)),
      cq(own(ibv_create_cq(context.get(), settings.cq_size, nullptr, channel.get(), 0), ibv_destroy_cq)),
      qp(create_qp(settings)) {}

Owned<ibv_qp> Side::create_qp(const Settings& settings) const {
  ibv_qp_init_attr wanted{nullptr, cq.get(), cq.get(), settings.srq, {32, 32, 2, 2, 256}, settings.type};
  return own(ibv_create_qp(pd.get(), &wanted), ibv_destroy_qp);
}

ibv_ah_attr Side::own_address() const {
  ibv_port_attr port{};
  check(-ibv_query_port(context.get(), 1, &port), "ibv_query_port");
  ibv_ah_attr path{.dlid = port.lid, .is_global = port.link_layer == IBV_LINK_LAYER_ETHERNET, .port_num = 1};
  check(ibv_query_gid(context.get(), 1, 0, &path.grh.dgid), "ibv_query_gid");
  return path;
}

void Side::connect(uint32_t peer, uint8_t rnr_retry) const {
  ibv_qp_attr wanted{.path_mtu = IBV_MTU_1024,
                     .qkey = qkey,
                     .dest_qp_num = peer,
                     .qp_access_flags = remote_rights,
                     .ah_attr = own_address(),
                     .max_rd_atomic = 4,
                     .max_dest_rd_atomic = 4,
                     .min_rnr_timer = 12,
                     .port_num = 1,
                     .timeout = 10,
                     .retry_cnt = 3,
                     .rnr_retry = rnr_retry};
  const auto enter = [&](ibv_qp_state state, int for_rc, int for_ud) {
    wanted.qp_state = state;
    const int mask = IBV_QP_STATE | (qp->qp_type == IBV_QPT_RC ? for_rc : for_ud);
    check(-ibv_modify_qp(qp.get(), &wanted, mask), "ibv_modify_qp");
  };
  constexpr int place = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
  enter(IBV_QPS_INIT, place | IBV_QP_ACCESS_FLAGS, place | IBV_QP_QKEY);
  enter(IBV_QPS_RTR,
        IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
            IBV_QP_MIN_RNR_TIMER,
        0);
  enter(IBV_QPS_RTS,
        IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
        IBV_QP_SQ_PSN);
}

void Side::post(ibv_send_wr request, ibv_sge local) const {
  request.sg_list = &local;
  request.num_sge = local.length != 0 ? 1 : 0;
  ibv_send_wr* bad = nullptr;
  check(-ibv_post_send(qp.get(), &request, &bad), "ibv_post_send");
}

void Side::post_receive(ibv_sge local, uint64_t id) const {
  ibv_recv_wr receive{id, nullptr, &local, 1};
  ibv_recv_wr* bad = nullptr;
  check(qp->srq != nullptr ? -ibv_post_srq_recv(qp->srq, &receive, &bad)
                           : -ibv_post_recv(qp.get(), &receive, &bad),
        "posting a receive");
}

std::optional<ibv_wc> Side::poll(double seconds) const {
  for (const fabtests::Deadline deadline(seconds);; usleep(100)) {
    const bool is_last = deadline.expired();
    ibv_wc completion{};
    if (check(ibv_poll_cq(cq.get(), 1, &completion), "ibv_poll_cq") == 1) return completion;
    if (is_last) return std::nullopt;
  }
}

ibv_wc Side::next() const {
  const auto completion = poll(patience_ms / 1000.0);
  require(completion.has_value(), "no completion came");
  return *completion;
}

ibv_wc_status Side::run(const ibv_send_wr& request, ibv_sge local) const {
  post(request, local);
  return next().status;
}

ibv_event_type Side::next_event() const {
  require(is_readable(context->async_fd, patience_ms), "no asynchronous event came");
  ibv_async_event event{};
  check(ibv_get_async_event(context.get(), &event), "ibv_get_async_event");
  ibv_ack_async_event(&event);
  return event.event_type;
}

ibv_send_wr request(ibv_wr_opcode opcode, unsigned flags) {
  return {.opcode = opcode, .send_flags = IBV_SEND_SIGNALED | flags};
}

ibv_send_wr rdma(ibv_wr_opcode opcode, uint64_t address, uint32_t key) {
  ibv_send_wr built = request(opcode);
  built.wr.rdma = {address, key};
  return built;
}

}  // namespace connectx_checks
