// SPDX-License-Identifier: BSD-2-Clause
#include "transport/verbs/thread_domain.hpp"

#include "base/statistics.hpp"
#include "transport/mlx5/completion_queue.hpp"

namespace forkverbs::transport {

void ThreadDomain::open(Interface wanted) noexcept {
  const verbs::Device& device = domain_.device();
  const auto allocate = [&]() -> Status {
    ibv_td_init_attr attributes{};
    FV_TRY_ASSIGN(td_, verbs::Td::make(nullptr, [&] { return ibv_alloc_td(device.context(), &attributes); }));
    FV_TRY_ASSIGN(parent_, domain_.pd().create_parent(td_.get()));
    return {};
  };
  close();
  if (device.quirks().has_sound_extended_verbs && allocate())
    interface_ = wanted == Interface::direct && mlx5::is_available() ? wanted : Interface::extended;
  if (interface_ == Interface::direct) {
    ++statistics.direct_endpoints;
  } else if (wanted == Interface::direct) {
    FV_INFO(
        FI_LOG_EP_CTRL,
        "FI_FORKVERBS_MLX5_DIRECT has no effect on %s: it needs mlx5, a free thread domain, and libmlx5's "
        "own settings for BlueFlame and signatures unset",
        device.name().c_str());
  }
}

void ThreadDomain::close() noexcept {
  interface_ = Interface::classic;
  parent_.reset();
  td_.reset();
}

}  // namespace forkverbs::transport
