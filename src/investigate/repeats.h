#pragma once

#include <optional>

#include "investigate/bench.h"
#include "rules/step/inquiry.h"

namespace whynan {

// The first op whose results differ between two traces of one step, beyond their last digits.
std::optional<OpId> first_difference(const Trace& one, const Trace& other);

// Repeats a step whose first repeat, `trace`, did not fail.
rules::Repeats repeat_again(Bench& bench, const Trace& trace);

}  // namespace whynan
