#pragma once

#include <vector>

#include "precision/suspect.h"

// What the float32 run shows that the narrow type cannot hold. As they are read from the reference,
// no hazard hides another. Many are harmless, and only a trial tells.
namespace whynan::precision {

std::vector<Suspect> hazards_in(const Emulation& run);

// The nodes around the values that would overflow on somewhat larger inputs.
Nodes near_overflow(const Emulation& run);

// The nodes from each epsilon that rounds to 0 to the op that it guards.
Nodes lost_guards(const Emulation& run);

// Whether rounding takes more than a few percent from the smallest elements.
bool has_tiny_elements(const Emulation& run, ValueId id);

}  // namespace whynan::precision
