#pragma once

#include "evidence/checkpoint.h"

namespace whynan::rules {

// Optimizers number their state by the order of their parameters. This sets `owner` for each slot
// whose place in that order, or whose shape, fits only one weight.
void name_slot_owners(std::vector<SavedTensor>& tensors);

}  // namespace whynan::rules
