#include "rules/checkpoint/faults.h"
#include "rules/rule_text.h"

namespace whynan::rules {

// The other rules for checkpoints are those that a run reports too.
std::vector<RuleText> checkpoint_rule_texts() {
  return {kInvalidVariance, kNeverUpdated, kBeyondHalf};
}

}  // namespace whynan::rules
