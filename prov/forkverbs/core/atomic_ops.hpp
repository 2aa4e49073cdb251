// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "core/member_entry.hpp"
#include "core/request.hpp"

namespace forkverbs::core {

// Every form of atomic, for an endpoint that has tx(), apply(const Atomic&) and
// query_atomic(fi_datatype, fi_op, fi_atomic_attr&, uint64_t flags), as fi_query_atomic defines it.
template <class Ep>
class AtomicForms {
 public:
  template <class Guard>
  static constexpr fi_ops_atomic table() noexcept {
    using E = MemberEntry<Ep, Guard>;
    auto table = unsupported<fi_ops_atomic>();
    table.write = E::template data<write>;
    table.writev = E::template data<writev>;
    table.writemsg = E::template data<writemsg>;
    table.inject = E::template data<inject>;
    table.readwrite = E::template data<fetch>;
    table.readwritev = E::template data<fetchv>;
    table.readwritemsg = E::template data<fetchmsg>;
    table.compwrite = E::template data<compare>;
    table.compwritev = E::template data<comparev>;
    table.compwritemsg = E::template data<comparemsg>;
    table.writevalid = E::template data<valid<0>>;
    table.readwritevalid = E::template data<valid<FI_FETCH_ATOMIC>>;
    table.compwritevalid = E::template data<valid<FI_COMPARE_ATOMIC>>;
    return table;
  }

 private:
  using Form = Atomic::Form;
  using Buffers = Atomic::Buffers;

  template <class T>
  static bool is_missing(std::span<T> list) noexcept {
    return list.data() == nullptr && !list.empty();
  }

  static ssize_t submit(Ep& ep, Form form, const fi_msg_atomic* m, Buffers compared, Buffers result,
                        uint64_t flags) noexcept {
    if (m == nullptr) return -FI_EINVAL;
    const Atomic request{.form = form,
                         .operand = {{m->msg_iov, m->iov_count}, m->desc},
                         .compare = compared,
                         .result = result,
                         .remote = {m->rma_iov, m->rma_iov_count},
                         .datatype = m->datatype,
                         .op = m->op,
                         .peer = m->addr,
                         .context = m->context,
                         .flags = flags | FI_ATOMIC | (form == Form::write ? FI_WRITE : FI_READ),
                         .data = m->data};
    if (is_missing(request.operand.parts) || is_missing(compared.parts) || is_missing(result.parts) ||
        is_missing(request.remote)) {
      return -FI_EINVAL;
    }
    return ep.apply(request);
  }

  // For the forms that name one remote range, as long as the local ones together.
  static ssize_t submit(Ep& ep, Form form, Buffers operand, Buffers compared, Buffers result, fi_addr_t peer,
                        fi_rma_ioc remote, fi_datatype datatype, fi_op op, void* context,
                        uint64_t flags) noexcept {
    const auto counted = op == FI_ATOMIC_READ ? result.parts : operand.parts;
    if (is_missing(counted)) return -FI_EINVAL;
    for (const fi_ioc& part : counted) remote.count += part.count;
    const fi_msg_atomic m{operand.parts.data(),
                          operand.descriptors,
                          operand.parts.size(),
                          peer,
                          &remote,
                          1,
                          datatype,
                          op,
                          context};
    return submit(ep, form, &m, compared, result, flags);
  }

  static uint64_t given(Ep& ep, uint64_t flags) noexcept { return ep.tx().flags_for(operation_flags(flags)); }

  static ssize_t write(Ep& ep, const void* buffer, size_t count, void* descriptor, fi_addr_t peer,
                       uint64_t address, uint64_t key, fi_datatype datatype, fi_op op,
                       void* context) noexcept {
    const fi_ioc operand{const_cast<void*>(buffer), count};
    return writev(ep, &operand, &descriptor, 1, peer, address, key, datatype, op, context);
  }

  static ssize_t writev(Ep& ep, const fi_ioc* iov, void** descriptors, size_t count, fi_addr_t peer,
                        uint64_t address, uint64_t key, fi_datatype datatype, fi_op op,
                        void* context) noexcept {
    return submit(ep, Form::write, {{iov, count}, descriptors}, {}, {}, peer, {address, 0, key}, datatype, op,
                  context, ep.tx().default_flags());
  }

  static ssize_t writemsg(Ep& ep, const fi_msg_atomic* m, uint64_t flags) noexcept {
    return submit(ep, Form::write, m, {}, {}, given(ep, flags));
  }

  static ssize_t inject(Ep& ep, const void* buffer, size_t count, fi_addr_t peer, uint64_t address,
                        uint64_t key, fi_datatype datatype, fi_op op) noexcept {
    const fi_ioc operand{const_cast<void*>(buffer), count};
    return submit(ep, Form::write, {{&operand, 1}}, {}, {}, peer, {address, 0, key}, datatype, op, nullptr,
                  FI_INJECT | no_context);
  }

  static ssize_t fetch(Ep& ep, const void* buffer, size_t count, void* descriptor, void* result,
                       void* result_descriptor, fi_addr_t peer, uint64_t address, uint64_t key,
                       fi_datatype datatype, fi_op op, void* context) noexcept {
    const fi_ioc operand{const_cast<void*>(buffer), count};
    const fi_ioc fetched{result, count};
    return fetchv(ep, &operand, &descriptor, 1, &fetched, &result_descriptor, 1, peer, address, key, datatype,
                  op, context);
  }

  static ssize_t fetchv(Ep& ep, const fi_ioc* iov, void** descriptors, size_t count, const fi_ioc* results,
                        void** result_descriptors, size_t result_count, fi_addr_t peer, uint64_t address,
                        uint64_t key, fi_datatype datatype, fi_op op, void* context) noexcept {
    return submit(ep, Form::fetch, {{iov, count}, descriptors}, {},
                  {{results, result_count}, result_descriptors}, peer, {address, 0, key}, datatype, op,
                  context, ep.tx().default_flags());
  }

  static ssize_t fetchmsg(Ep& ep, const fi_msg_atomic* m, const fi_ioc* results, void** result_descriptors,
                          size_t result_count, uint64_t flags) noexcept {
    return submit(ep, Form::fetch, m, {}, {{results, result_count}, result_descriptors}, given(ep, flags));
  }

  static ssize_t compare(Ep& ep, const void* buffer, size_t count, void* descriptor, const void* compared,
                         void* compared_descriptor, void* result, void* result_descriptor, fi_addr_t peer,
                         uint64_t address, uint64_t key, fi_datatype datatype, fi_op op,
                         void* context) noexcept {
    const fi_ioc operand{const_cast<void*>(buffer), count};
    const fi_ioc expected{const_cast<void*>(compared), count};
    const fi_ioc fetched{result, count};
    return comparev(ep, &operand, &descriptor, 1, &expected, &compared_descriptor, 1, &fetched,
                    &result_descriptor, 1, peer, address, key, datatype, op, context);
  }

  static ssize_t comparev(Ep& ep, const fi_ioc* iov, void** descriptors, size_t count, const fi_ioc* compared,
                          void** compared_descriptors, size_t compared_count, const fi_ioc* results,
                          void** result_descriptors, size_t result_count, fi_addr_t peer, uint64_t address,
                          uint64_t key, fi_datatype datatype, fi_op op, void* context) noexcept {
    return submit(ep, Form::compare, {{iov, count}, descriptors},
                  {{compared, compared_count}, compared_descriptors},
                  {{results, result_count}, result_descriptors}, peer, {address, 0, key}, datatype, op,
                  context, ep.tx().default_flags());
  }

  static ssize_t comparemsg(Ep& ep, const fi_msg_atomic* m, const fi_ioc* compared,
                            void** compared_descriptors, size_t compared_count, const fi_ioc* results,
                            void** result_descriptors, size_t result_count, uint64_t flags) noexcept {
    return submit(ep, Form::compare, m, {{compared, compared_count}, compared_descriptors},
                  {{results, result_count}, result_descriptors}, given(ep, flags));
  }

  template <uint64_t flags>
  static int valid(Ep& ep, fi_datatype datatype, fi_op op, size_t* count) noexcept {
    if (count == nullptr) return -FI_EINVAL;
    fi_atomic_attr attributes{};
    const int result = ep.query_atomic(datatype, op, attributes, flags);
    if (result == 0) *count = attributes.count;
    return result;
  }
};

template <class Ep, class Guard>
inline constinit fi_ops_atomic atomic_operations = AtomicForms<Ep>::template table<Guard>();

}  // namespace forkverbs::core
