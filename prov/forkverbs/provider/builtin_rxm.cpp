// SPDX-License-Identifier: BSD-2-Clause
// fi_fabric goes to the first provider of a name, and libfabric has no call that returns another. But each
// built-in provider is a static fi_provider, whose layout is public, so it can be found in libfabric's data.
// The search only reads, and follows no pointer that leads out of libfabric's own segments.
#include "provider/builtin_rxm.hpp"

#include <link.h>
#include <rdma/fi_errno.h>

#include <algorithm>
#include <cstring>
#include <span>

namespace forkverbs::provider {
namespace {

class Library {
 public:
  explicit Library(const dl_phdr_info& loaded) noexcept
      : base_{loaded.dlpi_addr}, segments_{loaded.dlpi_phdr, loaded.dlpi_phnum} {}

  // Whether these bytes lie in one segment that has the PF_* right.
  bool holds(const void* start, size_t size, unsigned right) const noexcept {
    return std::any_of(segments_.begin(), segments_.end(), [&](const Segment& segment) {
      const uintptr_t offset = reinterpret_cast<uintptr_t>(start) - base_ - segment.p_vaddr;
      return has(segment, right) && offset < segment.p_filesz && size <= segment.p_filesz - offset;
    });
  }

  const fi_provider* find_rxm() const noexcept {
    constexpr uintptr_t step = alignof(fi_provider);
    for (const Segment& segment : segments_) {
      if (!has(segment, PF_W)) continue;
      const uintptr_t start = base_ + segment.p_vaddr;
      const uintptr_t end = start + segment.p_filesz;
      for (uintptr_t at = (start + step - 1) & ~(step - 1); at + sizeof(fi_provider) <= end; at += step) {
        const auto* candidate = reinterpret_cast<const fi_provider*>(at);
        if (is_rxm(*candidate)) return candidate;
      }
    }
    return nullptr;
  }

 private:
  using Segment = ElfW(Phdr);

  static bool has(const Segment& segment, unsigned right) noexcept {
    return segment.p_type == PT_LOAD && (segment.p_flags & right) != 0;
  }

  // A libfabric that was built with a sanitizer has guard zones between its variables.
  [[gnu::no_sanitize_address]] bool is_rxm(const fi_provider& candidate) const noexcept {
    const size_t name_size = std::strlen(rxm_name) + 1;
    return FI_MAJOR(candidate.fi_version) == major_version_ && holds(candidate.name, name_size, PF_R) &&
           std::memcmp(candidate.name, rxm_name, name_size) == 0 &&
           holds(reinterpret_cast<const void*>(candidate.getinfo), 1, PF_X) &&
           holds(reinterpret_cast<const void*>(candidate.fabric), 1, PF_X);
  }

  uintptr_t base_;
  std::span<const Segment> segments_;
  uint32_t major_version_ = FI_MAJOR(fi_version());
};

int search(dl_phdr_info* loaded, size_t /*size*/, void* found) noexcept {
  const Library library{*loaded};
  // This text is libfabric's own, whereas the address of a function may be that of a wrapper around it.
  if (!library.holds(fi_strerror(FI_ETRUNC), 1, PF_R)) return 0;
  *static_cast<const fi_provider**>(found) = library.find_rxm();
  return 1;
}

}  // namespace

const fi_provider* find_builtin_rxm() noexcept {
  const fi_provider* found = nullptr;
  dl_iterate_phdr(search, static_cast<void*>(&found));
  return found;
}

}  // namespace forkverbs::provider
