// SPDX-License-Identifier: BSD-2-Clause
#include "provider/rxm_name.hpp"

#include "base/log.hpp"
#include "base/text.hpp"
#include "process/cancellation.hpp"
#include "process/library_start.hpp"
#include "provider/builtin_rxm.hpp"
#include "provider/c_memory.hpp"
#include "provider/getinfo.hpp"
#include "provider/provider.hpp"
#include "provider/rxm_settings.hpp"
#include "provider/transports.hpp"

namespace forkverbs::provider {
namespace {

constexpr const char* core_name = "verbs";

// All are written only while the plugin loads.
constinit fi_provider registration{};
constinit const fi_provider* builtin = nullptr;
constinit Role role;
constinit RxmHints from_environment;

std::string_view provider_in(const fi_fabric_attr* attributes) noexcept {
  return attributes != nullptr && attributes->prov_name != nullptr ? attributes->prov_name : "";
}

// Null if there are none. May throw std::bad_alloc.
core::Info native_entries(const char* node, const char* service, Hints hints) {
  if (hints.ep.type != FI_EP_UNSPEC && hints.ep.type != FI_EP_RDM) return nullptr;
  hints.ep.type = FI_EP_RDM;
  if (hints.tx.size == 0) hints.tx.size = from_environment.tx_size;
  if (hints.rx.size == 0) hints.rx.size = from_environment.rx_size;
  if (from_environment.forces_auto_progress) hints.domain.data_progress = FI_PROGRESS_AUTO;

  const process::NoCancellation guard;
  core::Info list = get_info(node, service, hints, role).value_or(nullptr);
  // libfabric appends ";ofi_rxm".
  for (fi_info* entry = list.get(); entry != nullptr; entry = entry->next)
    entry->fabric_attr->prov_name = c_string(core_name);
  return list;
}

// Leaves out ofi_rxm over our own MSG endpoints, which fi_fabric could not tell from native RDM.
void append_other_cores(fi_info** list, fi_info* layered) noexcept {
  while (*list != nullptr) list = &(*list)->next;
  while (layered != nullptr) {
    fi_info* entry = std::exchange(layered, layered->next);
    entry->next = nullptr;
    if (equal_in_any_case(provider_in(entry->fabric_attr), core_name)) {
      fi_freeinfo(entry);
    } else {
      *list = entry;
      list = &entry->next;
    }
  }
}

void report_no_builtin(std::string_view asked) noexcept {
  FV_WARN(FI_LOG_CORE,
          "\"%.*s\" needs libfabric's own ofi_rxm, which the alias hides and did not find in this libfabric: "
          "leave verbs out of FI_PROVIDER, or use a folder that holds only libverbs-fi.so",
          static_cast<int>(asked.size()), asked.data());
}

int getinfo_entry(uint32_t version, const char* node, const char* service, uint64_t flags,
                  const fi_info* hints, fi_info** result) noexcept {
  process::note_library_started();
  const std::string_view asked = provider_in(hints != nullptr ? hints->fabric_attr : nullptr);
  const Cores cores = cores_in(asked);
  *result = nullptr;
  if (cores.verbs) {
    const int error = catching([&] {
      *result = native_entries(node, service, Hints{version, flags, hints}).release();
      return 0;
    });
    if (error != 0) return error;
  }
  if (cores.others && builtin != nullptr) {
    fi_info* layered = nullptr;
    if (builtin->getinfo(version, node, service, flags, hints, &layered) == 0)
      append_other_cores(result, layered);
  } else if (!cores.verbs && cores.others && asked.find(';') != std::string_view::npos) {
    report_no_builtin(asked);
  }
  return *result != nullptr ? 0 : -FI_ENODATA;
}

int fabric_entry(fi_fabric_attr* attributes, fid_fabric** fabric, void* context) noexcept {
  if (cores_in(provider_in(attributes)).verbs)
    return core::open_fabric(*attributes, transports, fabric, context);
  return builtin != nullptr ? builtin->fabric(attributes, fabric, context) : -FI_ENODEV;
}

}  // namespace

Cores cores_in(std::string_view prov_name) noexcept {
  Cores cores;
  while (!prov_name.empty()) {
    const std::string_view layer = take_field(prov_name, ';');
    if (layer.starts_with('^')) {
      if (equal_in_any_case(layer.substr(1), core_name)) cores.verbs = false;
    } else if (!starts_with_any_case(layer, "ofi_")) {
      (equal_in_any_case(layer, core_name) ? cores.others : cores.verbs) = false;
    }
  }
  return cores;
}

fi_provider* start_as_rxm(const fi_provider& verbs, std::string_view filter) noexcept {
  if (registration.name != nullptr || leaves_out(filter, core_name)) return nullptr;
  const int error = catching([] {
    std::vector<std::string> warnings;
    from_environment = read_rxm_hints(warnings);
    for (const std::string& warning : warnings) FV_WARN(FI_LOG_CORE, "%s", warning.c_str());
    return 0;
  });
  if (error != 0) return nullptr;

  role = {.is_wanted = asks_for(filter, core_name)};
  builtin = find_builtin_rxm();
  // libfabric stamps this version on every entry, and the built-in refuses a higher one than its own. Of
  // equal versions the first to register wins, and plugins come first.
  registration = {.version = builtin != nullptr ? builtin->version : verbs.version,
                  .fi_version = verbs.fi_version,
                  .name = rxm_name,
                  .getinfo = getinfo_entry,
                  .fabric = fabric_entry};
  FV_INFO(FI_LOG_CORE, "answers as \"verbs;ofi_rxm\" too, with native endpoints");
  return &registration;
}

}  // namespace forkverbs::provider
