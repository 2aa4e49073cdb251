// SPDX-License-Identifier: BSD-2-Clause
#include <dlfcn.h>
#include <rdma/fi_ext_forkverbs.h>
#include <sys/utsname.h>

#include <filesystem>
#include <sstream>

#include "config.h"
#include "fabtests/common/domain.hpp"
#include "tools/check/checks.hpp"

namespace diagnosis {
namespace {

namespace fs = std::filesystem;

constexpr const char* plugin_file = "libforkverbs-fi.so";

std::string version_text(uint32_t version) {
  return std::to_string(FI_MAJOR(version)) + "." + std::to_string(FI_MINOR(version));
}

// A fabric opens without a device, and only ours has our extension.
std::optional<fi_forkverbs_status> ask_provider(std::string name) {
  fi_fabric_attr attributes{.name = name.data(), .prov_name = name.data(), .api_version = FI_VERSION(1, 17)};
  fid_fabric* opened = nullptr;
  if (fi_fabric(&attributes, &opened, nullptr) != 0) return std::nullopt;
  const fabtests::Fid<fid_fabric> fabric{opened};
  fi_forkverbs_ops* extension = nullptr;
  fi_forkverbs_status status{.size = sizeof status};
  if (fi_open_ops(&fabric->fid, FI_FORKVERBS_OPS, 0, reinterpret_cast<void**>(&extension), nullptr) != 0 ||
      extension->query(&status) != 0) {
    return std::nullopt;
  }
  return status;
}

// FI_PROVIDER lists the providers to use, or after a ^ those to leave out. Layers are joined by semicolons.
bool is_left_out(const std::string& name) {
  std::string filter = variable("FI_PROVIDER");
  if (filter.empty()) return false;
  const bool is_negated = filter.starts_with('^');
  for (char& letter : filter)
    letter = letter == ';' || letter == '^' ? ',' : static_cast<char>(std::tolower(letter));
  return (("," + filter + ",").find("," + name + ",") != std::string::npos) == is_negated;
}

// Where the plugin may be: on the path, where it was to be installed, or beside this program if moved.
std::optional<fs::path> find_plugin() {
  std::vector<fs::path> folders;
  std::istringstream path{variable("FI_PROVIDER_PATH")};
  for (std::string folder; std::getline(path, folder, ':');) folders.emplace_back(folder);
  std::error_code error;
  const fs::path prefix = fs::read_symlink("/proc/self/exe", error).parent_path().parent_path();
  folders.insert(folders.end(), {prefix / "lib/libfabric", prefix / "lib64/libfabric", PLUGIN_FOLDER});
  for (const fs::path& folder : folders) {
    if (fs::exists(folder / plugin_file, error)) return folder / plugin_file;
  }
  return std::nullopt;
}

void explain_absence(Report& report) {
  const auto file = find_plugin();
  if (!file) {
    report.problem("plugin", std::string{"libfabric did not find "} + plugin_file + ", and neither can we",
                   "install forkverbs, or export FI_PROVIDER_PATH=the folder that holds that file");
  } else if (dlopen(file->c_str(), RTLD_NOW) == nullptr) {
    report.problem("plugin", std::string{"it cannot be loaded: "} + dlerror(),
                   "install the library that is named, or build forkverbs against this libfabric");
  } else {
    report.problem("plugin", file->string() + " is not on libfabric's path",
                   "export FI_PROVIDER_PATH=" + file->parent_path().string());
  }
}

void describe_fork_mode(Report& report, const fi_forkverbs_status& status) {
  utsname system{};
  uname(&system);
  const bool copies = status.kernel_copies_on_fork != 0;
  report.ok("copy-on-fork",
            std::string{"Linux "} + system.release + (copies ? " reports it" : " does not report it"));

  if (status.fork_mode == FI_FORKVERBS_MODE_KERNEL) {
    report.ok("fork mode", "the kernel copies registered memory for a child");
  } else if (status.fork_mode == FI_FORKVERBS_MODE_MADVISE) {
    report.ok("fork mode", "madvise: the provider carries registered memory to a child");
  } else if (copies) {
    report.ok("fork mode", "none, which is safe on this kernel");
  } else {
    report.problem("fork mode", "none, on a kernel where a fork can corrupt the parent's buffers",
                   "unset FI_FORKVERBS_FORK_MODE");
  }
}

}  // namespace

std::optional<std::string> check_plugin(Report& report) {
  if (FI_VERSION_LT(fi_version(), FI_VERSION(1, 17))) {
    report.problem("libfabric", version_text(fi_version()), "install libfabric 1.17 or later");
    return std::nullopt;
  }
  report.ok("libfabric", version_text(fi_version()));

  std::string hidden;
  for (const std::string name : {"forkverbs", "verbs"}) {
    const auto status = ask_provider(name);
    if (!status) continue;
    if (is_left_out(name)) {
      if (hidden.empty()) hidden = name;
      continue;
    }
    report.ok("plugin", name == "verbs" ? "the alias loads, and answers as \"verbs\"" : "loads");
    if (name == "verbs" && !ask_provider("verbs;ofi_rxm")) {
      report.note("plugin", "\"verbs;ofi_rxm\" is libfabric's own ofi_rxm over the alias, and not native RDM",
                  "in the alias's folder, make librxm-fi.so a symbolic link to libverbs-fi.so");
    }
    if (name != "verbs" && variable("FI_PROVIDER").empty()) {
      report.note("plugin", "FI_PROVIDER is not set, so a job that names no provider gets a built-in one",
                  "export FI_PROVIDER=forkverbs");
    }
    describe_fork_mode(report, *status);
    return name;
  }
  if (hidden.empty()) {
    explain_absence(report);
  } else {
    report.problem("plugin", "it loads, but FI_PROVIDER=" + variable("FI_PROVIDER") + " leaves it out",
                   "export FI_PROVIDER=" + hidden);
  }
  return std::nullopt;
}

}  // namespace diagnosis
