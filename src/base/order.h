#pragma once

#include <algorithm>
#include <functional>

namespace whynan {

// A stable sort for short lists. Clang 19 rejects `std::stable_sort` and `std::stable_partition` of
// libstdc++ 12 under -Werror, because they call a deprecated function.
template <typename Range, typename Key>
void sort_keeping_ties(Range& items, Key key) {
  for (auto next = items.begin(); next != items.end(); ++next) {
    const auto place =
        std::ranges::upper_bound(items.begin(), next, std::invoke(key, *next), {}, key);
    std::rotate(place, next, next + 1);
  }
}

}  // namespace whynan
