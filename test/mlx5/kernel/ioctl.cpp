// SPDX-License-Identifier: BSD-2-Clause
#include <cstring>

#include "test/mlx5/kernel/verbs.hpp"

namespace connectx {

Ioctl::Ioctl(Caller& caller) : caller_(caller) {
  ib_uverbs_ioctl_hdr header{};
  caller.copy_in(caller.request().data, bytes_of(header));
  object_ = header.object_id;
  method_ = header.method_id;
  attributes_.resize(header.num_attrs);
  caller.copy_in(caller.request().data + sizeof header, std::as_writable_bytes(std::span{attributes_}));
}

const ib_uverbs_attr* Ioctl::find(uint16_t id) const {
  const auto found = std::ranges::find(attributes_, id, &ib_uverbs_attr::attr_id);
  return found == attributes_.end() ? nullptr : &*found;
}

uint64_t Ioctl::address_of(const ib_uverbs_attr& attribute) const {
  const auto index = static_cast<size_t>(&attribute - attributes_.data());
  return caller_.request().data + sizeof(ib_uverbs_ioctl_hdr) + index * sizeof attribute;
}

void Ioctl::read(uint16_t id, Bytes value) const {
  const ib_uverbs_attr* attribute = find(id);
  if (attribute == nullptr) return;
  value = value.first(std::min<size_t>(attribute->len, value.size()));
  // A short input is held in the attribute itself.
  if (attribute->len > sizeof attribute->data) return caller_.copy_in(attribute->data, value);
  std::memcpy(value.data(), &attribute->data, value.size());
}

void Ioctl::write(uint16_t id, ConstBytes value) const {
  const ib_uverbs_attr* attribute = find(id);
  if (attribute == nullptr) return;
  std::vector<std::byte> padded{value.begin(), value.end()};
  padded.resize(attribute->len);
  caller_.copy_out(attribute->data, padded);
  const uint16_t flags = attribute->flags | UVERBS_ATTR_F_VALID_OUTPUT;
  caller_.copy_out(address_of(*attribute) + offsetof(ib_uverbs_attr, flags), const_bytes_of(flags));
}

void Ioctl::output_handle(uint16_t id, uint64_t handle) const {
  const ib_uverbs_attr* attribute = find(id);
  require(attribute != nullptr, EINVAL);
  caller_.copy_out(address_of(*attribute) + offsetof(ib_uverbs_attr, data), const_bytes_of(handle));
}

}  // namespace connectx
