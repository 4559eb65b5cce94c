#pragma once

#include <cstdint>
#include <limits>
#include <span>

#include "evidence/column.h"

// The one test for values that are far out of line, whatever format stores them.
namespace whynan::rules {

struct OutlierSplit {
  // Every value of this magnitude or more is an outlier. It is infinite if there are none.
  double from = std::numeric_limits<double>::infinity();
  Extent usual{};  // The groups below that.
};

// Looks for a few values above a wide gap. `groups` hold the finite values other than 0 and other
// than codes for "missing", from the smallest magnitudes up. No group may span such a gap above
// `thresholds::kSmallestOutlier`.
OutlierSplit split_outliers(std::span<const Extent> groups, std::int64_t zeros);

}  // namespace whynan::rules
