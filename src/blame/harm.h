#pragma once

#include <vector>

#include "blame/origin.h"
#include "evidence/sighting.h"
#include "evidence/trace.h"

namespace whynan::blame {

// The possible origins of what `sighting` describes, the most likely first. None when `trace` does
// not show it, or when it is an error that numbers have no part in.
std::vector<Origin> origins_of_harm(const Trace& trace, const Sighting& sighting);

}  // namespace whynan::blame
