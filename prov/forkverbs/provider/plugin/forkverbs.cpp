// SPDX-License-Identifier: BSD-2-Clause
#include "provider/provider.hpp"

extern "C" [[gnu::visibility("default")]] fi_provider* fi_prov_ini() {
  return forkverbs::provider::start(forkverbs::provider::Name::forkverbs);
}
