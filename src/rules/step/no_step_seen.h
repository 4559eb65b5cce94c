#pragma once

#include <span>

#include "finding/finding.h"
#include "rules/step/process.h"

namespace whynan::rules {

// For code that ended well while nothing was seen to train or evaluate. Says why that may be.
Finding no_step_seen(std::span<const Process> processes);

}  // namespace whynan::rules
