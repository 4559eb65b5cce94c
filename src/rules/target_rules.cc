#include "rules/rule_text.h"

namespace whynan::rules {

std::vector<RuleText> target_rule_texts() { return {}; }

}  // namespace whynan::rules
