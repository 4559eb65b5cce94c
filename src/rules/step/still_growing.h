#pragma once

#include <optional>

#include "evidence/history.h"
#include "finding/finding.h"

namespace whynan::rules {

// A warning of a blow-up that is under way, but still finite. A single spike earns none.
std::optional<Finding> still_growing(const History& history);

}  // namespace whynan::rules
