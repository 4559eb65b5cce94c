#pragma once

#include <optional>
#include <vector>

#include "evidence/trace.h"

namespace whynan::blame {

// Samples of one batch.
struct Rows {
  int batch = 0;
  std::vector<int> rows{};
  bool is_certain = false;
};

// The batches that `value` was computed from, the latest first.
std::vector<int> batches_behind(const Trace& trace, ValueId value);

// The samples to which the elements of value `id` at `positions` may belong, the best guess first.
// Shapes alone are no proof: any axis may have the batch's size by chance.
std::vector<Rows> guess_rows(const Trace& trace, ValueId id, const Positions& positions);

}  // namespace whynan::blame
