// SPDX-License-Identifier: BSD-2-Clause
#include "base/settings.hpp"

namespace forkverbs {

constinit Settings settings;

}  // namespace forkverbs
