#pragma once

#include <optional>

#include "blame/origin.h"
#include "blame/rows.h"
#include "investigate/bench.h"

namespace whynan {

// The samples that `origin` is due to. None when it is the batch as a whole, or no data at all.
std::optional<blame::Rows> find_samples(Bench& bench, const Trace& trace,
                                        const blame::Origin& origin);

// Repeats the step with other samples of the batch in the place of `suspects`.
Outcome test_without(Bench& bench, const Trace& trace, const blame::Rows& suspects);

}  // namespace whynan
