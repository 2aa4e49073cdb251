// SPDX-License-Identifier: BSD-2-Clause
#include "core/fabric.hpp"

#include "core/domain.hpp"
#include "core/eq.hpp"
#include "core/op_table.hpp"
#include "core/wait_set.hpp"

namespace forkverbs::core {
namespace {

Status open_domain(Fabric& fabric, fi_info* info, fid_domain** domain, void* context) {
  if (info == nullptr || domain == nullptr) return fail(FI_EINVAL);
  FV_TRY_ASSIGN(*domain, Domain::open(fabric, *info, context));
  return {};
}

Status open_passive_endpoint(Fabric& fabric, fi_info* info, fid_pep** endpoint, void* context) {
  const auto factory = fabric.transports().open_passive_endpoint;
  if (factory == nullptr) return fail(FI_ENOSYS);
  if (info == nullptr || endpoint == nullptr) return fail(FI_EINVAL);
  FV_TRY_ASSIGN(*endpoint, factory(fabric, *info, context));
  return {};
}

Status open_eq(Fabric& fabric, fi_eq_attr* attributes, fid_eq** eq, void* context) {
  if (attributes == nullptr || eq == nullptr) return fail(FI_EINVAL);
  FV_TRY_ASSIGN(*eq, Eq::open(fabric, *attributes, context));
  return {};
}

Status open_wait_set(Fabric& fabric, fi_wait_attr* attributes, fid_wait** set) {
  if (attributes == nullptr || set == nullptr) return fail(FI_EINVAL);
  FV_TRY_ASSIGN(*set, WaitSet::open(fabric, *attributes));
  return {};
}

int try_wait(Fabric& /*fabric*/, fid** handles, int count) noexcept {
  if (count < 0 || (handles == nullptr && count > 0)) return -FI_EINVAL;
  for (int i = 0; i < count; ++i) {
    Waitable* waitable = waitable_of(handles[i]);
    if (waitable == nullptr) return -FI_EINVAL;
    if (const int result = waitable->try_wait(); result != 0) return result;
  }
  return 0;
}

int open_extension(Fabric& fabric, const char* name, uint64_t flags, void** operations, void* context) {
  const auto open = fabric.transports().open_extension;
  return open != nullptr ? open(&fabric.fid, name, flags, operations, context) : -FI_ENOSYS;
}

constinit fi_ops fid_operations = [] {
  auto table = unsupported<fi_ops>();
  table.close = Entry<Fabric>::close;
  table.ops_open = Entry<Fabric>::control<open_extension>;
  return table;
}();

constinit fi_ops_fabric fabric_operations = [] {
  auto table = unsupported<fi_ops_fabric>();
  table.domain = Entry<Fabric>::control<open_domain>;
  table.passive_ep = Entry<Fabric>::control<open_passive_endpoint>;
  table.eq_open = Entry<Fabric>::control<open_eq>;
  table.wait_open = Entry<Fabric>::control<open_wait_set>;
  table.trywait = Entry<Fabric>::plain<try_wait>;
  return table;
}();

}  // namespace

Fabric::Fabric(const fi_fabric_attr& attributes, const Transports& transports, void* context)
    : Object{fid_operations, context},
      name_{attributes.name != nullptr ? attributes.name : ""},
      transports_{transports} {
  ops = &fabric_operations;
  api_version = attributes.api_version;
}

int open_fabric(const fi_fabric_attr& attributes, const Transports& transports, fid_fabric** fabric,
                void* context) noexcept {
  if (fabric == nullptr) return -FI_EINVAL;
  return catching([&] {
    *fabric = new Fabric{attributes, transports, context};
    return 0;
  });
}

}  // namespace forkverbs::core
