#pragma once

#include <string_view>

#include "evidence/target.h"

namespace whynan::rules {

// What to use in place of an op that targets often lack. Empty if nothing is known.
std::string_view equivalent_of(const TargetNode& node);

}  // namespace whynan::rules
