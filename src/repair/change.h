#pragma once

#include <functional>
#include <optional>
#include <string>

#include "finding/finding.h"

namespace whynan::repair {

enum class Imputation { kMean, kMedian, kMostFrequent };

// One line of the list of changes. The place is in the original.
struct Change {
  Place place{};
  // "stated the true size". One that loses data begins as "dropped the row: `age` is missing" does.
  std::string text{};
};

using ChangeLog = std::function<void(const Change&)>;

}  // namespace whynan::repair
