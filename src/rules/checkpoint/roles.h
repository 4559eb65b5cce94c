#pragma once

#include "evidence/checkpoint.h"

namespace whynan::rules {

// Gives each tensor a role, a layer and, for optimizer state, the weight that it belongs to.
void assign_roles(Checkpoint& checkpoint);

// Tells weights and training state from a dataset of the same format, by names and shapes alone.
bool holds_weights(Checkpoint listing);
// For a format that nearly always holds weights.
bool holds_samples(const Checkpoint& listing);

bool is_parameter(TensorRole role);
bool is_statistic(TensorRole role);
bool is_slot(TensorRole role);

}  // namespace whynan::rules
