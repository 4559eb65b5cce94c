#include "capsule/capsule.h"

#include <algorithm>

namespace whynan::capsule {

bool OpResult::is_bad() const {
  return !error.empty() || std::ranges::any_of(outputs, [](const Stats& stats) {
    return stats.nan + stats.pos_inf + stats.neg_inf > 0;
  });
}

}  // namespace whynan::capsule
