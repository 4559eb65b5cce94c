#pragma once

#include <vector>

#include "rules/rule_text.h"

namespace whynan::rules {

// Every rule that whynan can report, sorted by id.
std::vector<RuleText> catalog();

}  // namespace whynan::rules
