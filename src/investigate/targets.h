#pragma once

#include "evidence/history.h"
#include "investigate/bench.h"
#include "rules/step/inquiry.h"

namespace whynan {

// Some losses take any target without complaint, and the run then diverges. Fills in
// `inquiry.accepted_target` when the step that upset the training, or the failing one, had such.
void look_for_accepted_target(Bench& bench, const History& history, rules::Inquiry& inquiry);

}  // namespace whynan
