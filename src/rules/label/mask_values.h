#pragma once

#include <optional>

#include "evidence/class_mask.h"
#include "evidence/expectations.h"
#include "finding/finding.h"
#include "rules/rule_text.h"

namespace whynan::rules {

extern const RuleText kMaskValueOutOfRange;
extern const RuleText kAmbiguousMask;

// Finds nothing without `num_classes`.
std::optional<Finding> check_mask_values(const ClassMask& mask, const Expectations& expected,
                                         const Place& place);

// For a file that only the name of its folder makes a mask.
bool looks_like_photograph(const ClassMask& mask);

}  // namespace whynan::rules
