// SPDX-License-Identifier: BSD-2-Clause
#include "provider/rxm_settings.hpp"

#include <algorithm>
#include <cstdlib>

#include "base/text.hpp"
#include "protocol/limits.hpp"
#include "provider/refusal.hpp"

namespace forkverbs::provider {
namespace {

using Warnings = std::vector<std::string>;

// A buffer must hold the description of a rendezvous.
constexpr size_t least_buffer_size = 104;
constexpr size_t default_segments = 8;

// ofi_rxm takes the digits that the text starts with, so "32K" is 32.
std::optional<size_t> read_number(const char* name, size_t least, size_t most, Warnings& warnings) {
  const char* text = std::getenv(name);
  if (text == nullptr) return std::nullopt;
  char* end = nullptr;
  const long number = std::strtol(text, &end, 0);
  const size_t value = std::clamp(static_cast<size_t>(number), least, most);
  if (end == text || *end != '\0' || number < 0 || value != static_cast<size_t>(number)) {
    warnings.push_back(
        formatted("%s=%.80s is not valid: it takes a number from %zu to %zu, with no unit; using %zu", name,
                  text, least, most, value));
  }
  return value;
}

bool read_switch(const char* name, Warnings& warnings) {
  const char* text = std::getenv(name);
  if (text == nullptr) return false;
  if (means_true(text)) return true;
  const auto is_text = [&](const char* word) { return equal_in_any_case(text, word); };
  if (std::ranges::none_of(std::array{"0", "false", "no", "off"}, is_text))
    warnings.push_back(formatted("%s=%.80s is not valid: it takes 0 or 1; using 0", name, text));
  return false;
}

}  // namespace

// FI_OFI_RXM_EAGER_LIMIT is not among them: ofi_rxm heeds it only over TCP.
void read_rxm_limits(ReadSettings& read) {
  Settings& values = read.values;
  const size_t eager = read_number("FI_OFI_RXM_BUFFER_SIZE", least_buffer_size, INT32_MAX, read.warnings)
                           .value_or(values.rxm_eager_limit);
  const size_t segmented =
      read_number("FI_OFI_RXM_SAR_LIMIT", 0, SIZE_MAX, read.warnings).value_or(default_segments * eager);
  values.rxm_eager_limit = eager;
  // A segment's header has 16 bits for its size.
  values.rxm_sar_limit = eager > UINT16_MAX ? eager : std::max(eager, segmented);
  values.rxm_rendezvous_writes = read_switch("FI_OFI_RXM_USE_RNDV_WRITE", read.warnings);
}

RxmHints read_rxm_hints(Warnings& warnings) {
  return {.tx_size = read_number("FI_OFI_RXM_TX_SIZE", 0, protocol::max_transmits, warnings).value_or(0),
          .rx_size = read_number("FI_OFI_RXM_RX_SIZE", 0, protocol::max_transmits, warnings).value_or(0),
          .forces_auto_progress = read_switch("FI_OFI_RXM_DATA_AUTO_PROGRESS", warnings)};
}

}  // namespace forkverbs::provider
