#pragma once

#include <optional>

#include "finding/finding.h"
#include "rules/rule_text.h"
#include "rules/step/inquiry.h"

namespace whynan::rules {

// A rule for a bad step. `check` leaves out what all findings share: the rule's id, the step, the
// samples and the path to the harm.
struct Rule {
  RuleText text;
  std::optional<Finding> (*check)(const Inquiry&);
};

}  // namespace whynan::rules
