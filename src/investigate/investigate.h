#pragma once

#include <vector>

#include "evidence/history.h"
#include "evidence/sighting.h"
#include "finding/finding.h"
#include "investigate/experiment.h"

namespace whynan {

// Runs experiments on a bad step until its cause is named. No findings means that the sighting is
// harmless, or is an error that numbers have no part in.
std::vector<Finding> investigate(Subject& subject, const Sighting& sighting,
                                 const History& history);

}  // namespace whynan
