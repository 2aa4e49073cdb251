// SPDX-License-Identifier: BSD-2-Clause
#include "core/pollable.hpp"

#include <algorithm>

namespace forkverbs::core {

void Pollable::attach(Source& source) {
  if (std::find(sources_.begin(), sources_.end(), &source) == sources_.end()) sources_.push_back(&source);
}

void Pollable::detach(Source& source) noexcept {
  std::erase(sources_, &source);
}

bool Pollable::poll() noexcept {
  progress();
  return has_news();
}

void Pollable::prepare_to_sleep() noexcept {
  if (!can_sleep()) {
    progress();
    return;
  }
  wait_.clear();
  for (Source* source : sources_) source->prepare_to_sleep();
  may_be_asleep_ = true;
}

int Pollable::try_wait() noexcept {
  if (wait_.kind() == FI_WAIT_NONE) return -FI_EINVAL;
  if (const int error = domain().make_current(); error != 0) return error;
  const Domain::Locked guard{domain()};
  if (has_news()) return -FI_EAGAIN;
  prepare_to_sleep();
  return has_news() ? -FI_EAGAIN : 0;
}

}  // namespace forkverbs::core
