#pragma once

#include <string>

#include "finding/finding.h"

namespace whynan::rules {

// For an op of a capsule that failed at `place`, and is finite on this machine.
Finding differs_on_replay(const std::string& op, const std::string& place);

}  // namespace whynan::rules
