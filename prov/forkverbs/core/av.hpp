// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <unordered_map>
#include <vector>

#include "core/address_codec.hpp"
#include "core/domain.hpp"

namespace forkverbs::core {

// An address vector. Both types hand out indexes. It is all description, so a child uses it as it is.
class Av final : public Object<fid_av, FI_CLASS_AV>, public Guarded {
 public:
  // An endpoint that keeps state for addresses. Told of changes under all of the domain's locks.
  class Listener
      : public boost::intrusive::list_base_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>> {
   public:
    virtual void address_added(fi_addr_t index, const RawAddress& address) noexcept = 0;
    virtual void address_removed(fi_addr_t index, const RawAddress& address) noexcept = 0;

   protected:
    ~Listener() = default;
  };

  static Result<fid_av*> open(Domain& domain, fi_av_attr& attributes, void* context);
  Av(Domain& domain, const AddressCodec& codec, void* context) noexcept;

  void add_listener(Listener& listener) noexcept { listeners_.push_back(listener); }

  // Null for an index that holds no address.
  const RawAddress* at(fi_addr_t index) const noexcept {
    return index < entries_.size() && entries_[index].insertions != 0 ? &entries_[index].address : nullptr;
  }

  // FI_ADDR_NOTAVAIL for an address that is not here.
  fi_addr_t index_of(const RawAddress& address) const noexcept;

 private:
  struct Slot {
    RawAddress address;
    // An address inserted twice keeps its index, and must be removed twice.
    size_t insertions;
  };

  struct Hash {
    size_t operator()(const RawAddress& address) const noexcept;
  };

  static fi_ops_av operations;

  template <class Next>
  int insert_each(size_t count, fi_addr_t* indexes, uint64_t flags, void* context, Next next) noexcept;
  Result<fi_addr_t> add(const RawAddress& address) noexcept;

  int insert(const void* addresses, size_t count, fi_addr_t* indexes, uint64_t flags, void* context) noexcept;
  int insert_service(const char* host, const char* service, fi_addr_t* index, uint64_t flags,
                     void* context) noexcept;
  int insert_symmetric(const char* host, size_t hosts, const char* service, size_t services,
                       fi_addr_t* indexes, uint64_t flags, void* context) noexcept;
  int remove(const fi_addr_t* indexes, size_t count, uint64_t flags) noexcept;
  int look_up(fi_addr_t index, void* address, size_t* length) const noexcept;
  const char* describe(const void* address, char* buffer, size_t* length) const noexcept;
  uint32_t format() const noexcept { return domain().info().addr_format; }

  const AddressCodec& codec_;
  std::vector<Slot> entries_;
  // A heap of the free slots, since FI_AV_TABLE must hand out the lowest.
  std::vector<fi_addr_t> free_;
  std::unordered_map<RawAddress, fi_addr_t, Hash> indexes_;
  boost::intrusive::list<Listener, boost::intrusive::constant_time_size<false>> listeners_;
};

}  // namespace forkverbs::core
