#pragma once

#include <vector>

#include "blame/origin.h"
#include "evidence/sighting.h"
#include "evidence/trace.h"

namespace whynan::blame {

// The possible origins of what `sighting` describes, the most likely first. None when `trace` does
// not show it, or when it is an error that numbers have no part in.
std::vector<Origin> origins_of_harm(const Trace& trace, const Sighting& sighting);

// Whether an exception's text speaks of a NaN, an infinity or a value out of its range.
bool sounds_numeric(const std::string& error);

}  // namespace whynan::blame
