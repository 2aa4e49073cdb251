// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include "core/cq.hpp"
#include "core/member_entry.hpp"

namespace forkverbs::core {
namespace detail {

template <class Source, class Guard>
decltype(fi_ops_cq::read) read_entry(fi_cq_format format) noexcept {
  using Entry = MemberEntry<Cq, Guard>;
  switch (format) {
    case FI_CQ_FORMAT_TAGGED: return Entry::template data<Source::template read<fi_cq_tagged_entry>>;
    case FI_CQ_FORMAT_DATA: return Entry::template data<Source::template read<fi_cq_data_entry>>;
    case FI_CQ_FORMAT_MSG: return Entry::template data<Source::template read<fi_cq_msg_entry>>;
    default: return Entry::template data<Source::template read<fi_cq_entry>>;
  }
}

}  // namespace detail

// Makes fi_cq_read call `Source::read<Format>`, for the CQ's format and threading model.
template <class Source>
void read_directly_from(Cq& cq) noexcept {
  const fi_cq_format format = cq.attributes().format;
  cq.serve_reads_with(cq.domain().is_thread_safe() ? detail::read_entry<Source, Locked>(format)
                                                   : detail::read_entry<Source, Unlocked>(format));
}

}  // namespace forkverbs::core
