// SPDX-License-Identifier: BSD-2-Clause
// A fork while another thread is in the process's first fi_getinfo.
#include <dirent.h>
#include <gnu/libc-version.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <thread>

#include "test/device/process_support.hpp"

namespace process_tests {
namespace {

// libfabric looks for plugins here after it has loaded ours, and still holds its lock.
constexpr const char* last_folder = "/no/plugins";
std::atomic<bool> is_starting = false;

TEST(LibraryStart, AChildCanCallLibfabricWhateverAnotherThreadHadBegun) {
  if (strverscmp(gnu_get_libc_version(), "2.36") < 0)
    GTEST_SKIP() << "a fork handler can wait only from glibc 2.36";
  in_new_process([] {
    const char* ours = std::getenv("FI_PROVIDER_PATH");
    require(ours != nullptr, "FI_PROVIDER_PATH is not set");
    setenv("FI_PROVIDER_PATH", (std::string{ours} + ":" + last_folder).c_str(), 1);
    const std::jthread starter{[] { get_info(options_for(FI_EP_RDM)); }};
    for (Deadline deadline; !is_starting;) deadline.pause("libfabric's start");
    Child{[](const Channel& /*channel*/) { get_info(options_for(FI_EP_RDM)); }}.join();
  });
}

}  // namespace
}  // namespace process_tests

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's names are reserved
extern "C" [[gnu::visibility("default")]] int scandir(const char* folder, dirent*** entries,
                                                      int (*filter)(const dirent*),
                                                      int (*compare)(const dirent**, const dirent**)) {
  using namespace process_tests;
  if (std::strcmp(folder, last_folder) == 0) {
    is_starting = true;
    usleep(500'000);
  }
  return next_definition<int(const char*, dirent***, decltype(filter), decltype(compare))>("scandir")(
      folder, entries, filter, compare);
}
