#include "rules/rule_text.h"

namespace whynan::rules {

std::vector<RuleText> checkpoint_rule_texts() { return {}; }

}  // namespace whynan::rules
