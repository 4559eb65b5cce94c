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
  std::string text{};  // "stated the true size", "dropped the row: `age` is missing".
  bool loses_data = false;
};

using ChangeLog = std::function<void(const Change&)>;

}  // namespace whynan::repair
