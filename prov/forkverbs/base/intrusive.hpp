// SPDX-License-Identifier: BSD-2-Clause
#pragma once

#include <boost/intrusive/list.hpp>

namespace forkverbs {

// An object with a hook leaves its list when it is destroyed. One that can be on several lists at once has
// a hook with a different tag for each.
template <class Tag = void>
using Hook = boost::intrusive::list_base_hook<boost::intrusive::tag<Tag>,
                                              boost::intrusive::link_mode<boost::intrusive::auto_unlink>>;
template <class T, class Tag = void>
using List = boost::intrusive::list<T, boost::intrusive::base_hook<Hook<Tag>>,
                                    boost::intrusive::constant_time_size<false>>;

// Appends `item` unless it is on the list already.
template <class T, class Tag>
void enlist(List<T, Tag>& list, T& item) noexcept {
  if (!item.Hook<Tag>::is_linked()) list.push_back(item);
}

// `visit` may unlink or destroy the item that it is given.
template <class Items, class Visit>
void for_each_item(Items& items, Visit visit) noexcept {
  for (auto next = items.begin(); next != items.end();) visit(*next++);
}

}  // namespace forkverbs
