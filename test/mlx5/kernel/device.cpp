// SPDX-License-Identifier: BSD-2-Clause
// How the device describes itself: as a ConnectX-5 with one port, without DEVX and on-demand paging.
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/mlx5-abi.h>

#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "test/mlx5/kernel/verbs.hpp"

namespace connectx {
namespace {

constexpr uint32_t plenty = 1U << 17;
constexpr uint32_t gid_table_length = 8;

ib_uverbs_gid_entry gid_entry(uint32_t index) {
  ib_uverbs_gid_entry entry{.gid_index = index,
                            .port_num = 1,
                            .gid_type = port.gids[index].type,
                            .netdev_ifindex = port.is_roce() ? interface_index : 0};
  std::memcpy(entry.gid, port.gids[index].gid.data(), sizeof entry.gid);
  return entry;
}

std::string text_of(const Gid& gid) {
  std::string text;
  for (size_t at = 0; at < gid.size(); at += 2) {
    char group[6];
    std::snprintf(group, sizeof group, ":%02x%02x", gid[at], gid[at + 1]);
    text += group;
  }
  return text.substr(1);
}

}  // namespace

void describe_context(const Ioctl& call, int async_fd) {
  // With no static BlueFlame registers, the library allocates UARs as it needs them.
  mlx5_ib_alloc_ucontext_resp driver{};
  driver.qp_tab_size = plenty;
  driver.bf_reg_size = 512;
  driver.cache_line_size = 64;
  driver.max_rq_desc_sz = 512;
  driver.max_sq_desc_sz = 1024;
  driver.max_send_wqebb = driver.max_recv_wr = driver.max_srq_recv_wr = deepest_queue;
  driver.num_ports = 1;
  driver.comp_mask = MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_ECE;
  driver.response_length = sizeof driver;
  driver.cqe_version = 1;
  driver.cmds_supp_uhw = MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE | MLX5_USER_CMDS_SUPP_UHW_CREATE_AH;
  driver.log_uar_size = 12;
  driver.num_uars_per_page = 1;
  call.output(driver, UVERBS_ATTR_UHW_OUT);
  call.output(ib_uverbs_get_context_resp{.async_fd = static_cast<uint32_t>(async_fd), .num_comp_vectors = 1});
}

void query_device(const Ioctl& call, bool is_extended) {
  // This is how the library learns that commands can go through the ioctl.
  require(call.find(UVERBS_ATTR_CORE_OUT) != nullptr, ENOSPC);
  ib_uverbs_ex_query_device_resp extended{};
  extended.response_length = std::min<uint32_t>(sizeof extended, call.find(UVERBS_ATTR_CORE_OUT)->len);
  ib_uverbs_query_device_resp& device = extended.base;
  device.node_guid = device.sys_image_guid = htobe64(node_guid);
  device.vendor_id = 0x2c9;
  device.vendor_part_id = 4119;
  device.phys_port_cnt = 1;
  device.device_cap_flags = IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_SYS_IMAGE_GUID |
                            IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_MEM_WINDOW |
                            IBV_DEVICE_MEM_WINDOW_TYPE_2B | IBV_DEVICE_MEM_MGT_EXTENSIONS;
  extended.device_cap_flags_ex = device.device_cap_flags;
  device.max_mr_size = ~uint64_t{0};
  device.page_size_cap = ~uint64_t{0xfff};
  device.max_qp = device.max_cq = device.max_pd = device.max_srq = device.max_ah = plenty;
  device.max_mr = device.max_mw = 1U << 24;
  device.max_cqe = deepest_cq;
  device.max_qp_wr = deepest_queue;
  device.max_srq_wr = deepest_queue - 1;
  device.max_sge = device.max_sge_rd = most_segments;
  device.max_srq_sge = most_segments + 1;
  device.max_qp_rd_atom = device.max_qp_init_rd_atom = 16;
  device.max_res_rd_atom = 16 * plenty;
  device.atomic_cap = IBV_ATOMIC_HCA;
  device.max_pkeys = 1;
  call.output(mlx5_ib_query_device_resp{}, UVERBS_ATTR_UHW_OUT);
  is_extended ? call.output(extended) : call.output(device);
}

void query_port(const Ioctl& call) {
  require(call.input<ib_uverbs_query_port>().port_num == 1, EINVAL);
  constexpr uint8_t four_lanes = 2;
  constexpr uint8_t edr = 32;
  constexpr uint8_t link_up = 5;
  constexpr uint8_t polling = 2;
  ib_uverbs_query_port_resp link{};
  link.state = port.is_up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
  link.phys_state = port.is_up ? link_up : polling;
  link.max_mtu = IBV_MTU_4096;
  link.active_mtu = port.mtu();
  link.link_layer = port.is_roce() ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND;
  link.flags = port.is_roce() ? IBV_QPF_GRH_REQUIRED : 0;
  link.lid = link.sm_lid = port.lid();
  link.gid_tbl_len = gid_table_length;
  link.pkey_tbl_len = 1;
  link.max_msg_sz = largest_message;
  link.active_width = four_lanes;
  link.active_speed = edr;
  call.output(link);
}

void query_gid(const Ioctl& call) {
  const auto index = call.input<uint64_t>(UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX);
  require(call.input<uint64_t>(UVERBS_ATTR_QUERY_GID_ENTRY_PORT) == 1 && index < gid_table_length, EINVAL);
  require(index < port.gids.size(), ENODATA);
  call.output(gid_entry(static_cast<uint32_t>(index)), UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY);
}

void query_gid_table(const Ioctl& call) {
  std::vector<ib_uverbs_gid_entry> entries;
  for (uint32_t index = 0; index < port.gids.size(); ++index) entries.push_back(gid_entry(index));
  const ConstBytes table = std::as_bytes(std::span{entries});
  const ib_uverbs_attr* room = call.find(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES);
  require(room != nullptr && room->len >= table.size(), EINVAL);
  call.write(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, table);
  call.output(uint64_t{entries.size()}, UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES);
}

void write_sysfs(const std::string& root) {
  namespace fs = std::filesystem;
  const auto put = [](const fs::path& file, const std::string& value) {
    fs::create_directories(file.parent_path());
    std::ofstream{file} << value << '\n';
  };
  const fs::path classes = fs::path{root} / "class";
  const fs::path slot = fs::path{root} / "devices/pci0000:00/0000:00:01.0";
  const fs::path card = slot / "infiniband/mlx5_0";
  put(classes / "infiniband_verbs/abi_version", "6");
  put(classes / "infiniband_verbs/uverbs0/ibdev", "mlx5_0");
  put(classes / "infiniband_verbs/uverbs0/abi_version", "1");
  put(classes / "infiniband_verbs/uverbs0/dev", "1:5");
  put(classes / "misc/rdma_cm/abi_version", "4");
  put(slot / "vendor", "0x15b3");
  put(slot / "device", "0x1017");
  put(slot / "modalias", "pci:v000015B3d00001017sv000015B3sd00000001bc02sc07i00");
  put(card / "node_type", "1: CA");
  put(card / "node_guid", "0200:0000:0000:0001");
  put(card / "ports/1/state", "4: ACTIVE");
  put(card / "ports/1/link_layer", port.is_roce() ? "Ethernet" : "InfiniBand");
  put(card / "ports/1/pkeys/0", "0xffff");
  for (uint32_t index = 0; index < gid_table_length; ++index) {
    const std::string name = std::to_string(index);
    put(card / "ports/1/gids" / name, text_of(index < port.gids.size() ? port.gids[index].gid : Gid{}));
    if (index >= port.gids.size()) continue;
    const bool is_routable = port.gids[index].type == IBV_GID_TYPE_ROCE_V2;
    put(card / "ports/1/gid_attrs/types" / name, is_routable ? "RoCE v2" : "IB/RoCE v1");
    if (port.is_roce()) put(card / "ports/1/gid_attrs/ndevs" / name, "eth0");
  }
  fs::create_directories(fs::path{root} / "bus/pci");
  fs::create_directories(classes / "infiniband");
  fs::create_directory_symlink(card, classes / "infiniband/mlx5_0");
  fs::create_directory_symlink(slot, card / "device");
  fs::create_directory_symlink(fs::path{root} / "bus/pci", slot / "subsystem");
}

}  // namespace connectx
