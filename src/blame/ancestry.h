#pragma once

#include <vector>

#include "evidence/trace.h"

namespace whynan::blame {

// `value` and everything that it was computed from, the latest first.
std::vector<ValueId> ancestors_of(const Trace& trace, ValueId value);

// `value` as it was before any views, copies and casts.
ValueId before_moves(const Trace& trace, ValueId value);

bool depends_on(const Trace& trace, ValueId value, Provenance provenance);

}  // namespace whynan::blame
