// SPDX-License-Identifier: BSD-2-Clause
// Plain verbs objects, for the tests of the model itself.
#pragma once

#include <gtest/gtest.h>
#include <infiniband/verbs.h>

#include <memory>
#include <optional>
#include <string>

#include "fabtests/common/failure.hpp"
#include "fabtests/common/memory.hpp"

namespace connectx_checks {

template <class T>
using Owned = std::unique_ptr<T, int (*)(T*)>;

template <class T>
Owned<T> own(T* object, int (*destroy)(T*)) {
  if (object == nullptr) fabtests::fail("creating a verbs object", errno);
  return {object, destroy};
}

inline constexpr int remote_rights =
    IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
inline constexpr int all_rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND | remote_rights;
inline constexpr uint32_t page = 4096;

void inject(const std::string& action);
// The lines of the model's trace that hold this text.
size_t traced(const std::string& text);
bool is_readable(int fd, int timeout_ms);

struct Settings {
  int cq_size = 63;
  ibv_srq* srq = nullptr;
  uint8_t rnr_retry = 7;
  ibv_qp_type type = IBV_QPT_RC;
};

// A queue pair on a context of its own, with one CQ and four registered pages.
struct Side {
  explicit Side(const Settings& settings = {});

  Owned<ibv_qp> create_qp(const Settings& settings) const;
  void connect(uint32_t peer, uint8_t rnr_retry = 7) const;
  ibv_ah_attr own_address() const;

  uint64_t address(size_t offset = 0) const { return reinterpret_cast<uintptr_t>(memory.data()) + offset; }
  ibv_sge bytes(size_t offset, uint32_t length) const { return {address(offset), length, mr->lkey}; }
  void post(ibv_send_wr request, ibv_sge local = {}) const;
  void post_receive(ibv_sge local, uint64_t id = 0) const;
  std::optional<ibv_wc> poll(double seconds) const;
  // Throws if no completion comes.
  ibv_wc next() const;
  ibv_wc_status run(const ibv_send_wr& request, ibv_sge local = {}) const;
  ibv_event_type next_event() const;

  fabtests::Mapping memory{4 * page};
  Owned<ibv_context> context;
  Owned<ibv_pd> pd;
  Owned<ibv_mr> mr;
  Owned<ibv_comp_channel> channel;
  Owned<ibv_cq> cq;
  Owned<ibv_qp> qp;
};

// Each is signalled.
ibv_send_wr request(ibv_wr_opcode opcode, unsigned flags = 0);
ibv_send_wr rdma(ibv_wr_opcode opcode, uint64_t address, uint32_t key);

class Connected : public testing::Test {
 protected:
  explicit Connected(const Settings& settings = {}) : a(settings), b(settings) {
    a.connect(b.qp->qp_num, settings.rnr_retry);
    b.connect(a.qp->qp_num, settings.rnr_retry);
  }

  Side a;
  Side b;
};

}  // namespace connectx_checks
