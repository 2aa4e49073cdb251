// SPDX-License-Identifier: BSD-2-Clause
#include "transport/verbs/thread_domain.hpp"

#include "transport/mlx5/completion_queue.hpp"

namespace forkverbs::transport {

void ThreadDomain::open(Interface wanted) noexcept {
  const verbs::Device& device = domain_.device();
  const auto allocate = [&]() -> Status {
    ibv_td_init_attr attributes{};
    FV_TRY_ASSIGN(td_, verbs::Td::make("allocate a thread domain",
                                       [&] { return ibv_alloc_td(device.context(), &attributes); }));
    FV_TRY_ASSIGN(parent_, domain_.pd().create_parent(td_.get()));
    return {};
  };
  close();
  if (device.quirks().has_sound_extended_verbs && allocate())
    interface_ = wanted == Interface::direct && mlx5::is_available() ? wanted : Interface::extended;
  if (wanted == Interface::direct) {
    FV_INFO(FI_LOG_EP_CTRL, "an endpoint on %s uses %s", device.name().c_str(),
            interface_ == wanted ? "the direct mlx5 path"
                                 : "verbs, since the direct path needs mlx5 and a thread domain");
  }
}

void ThreadDomain::close() noexcept {
  interface_ = Interface::classic;
  parent_.reset();
  td_.reset();
}

}  // namespace forkverbs::transport
