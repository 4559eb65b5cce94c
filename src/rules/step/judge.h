#pragma once

#include <vector>

#include "finding/finding.h"
#include "rules/step/inquiry.h"

namespace whynan::rules {

// The root cause of a bad step, followed by any lasting damage that it did.
std::vector<Finding> judge(const Inquiry& inquiry);

}  // namespace whynan::rules
