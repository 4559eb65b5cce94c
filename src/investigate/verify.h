#pragma once

#include "evidence/history.h"
#include "finding/finding.h"
#include "investigate/bench.h"
#include "rules/step/inquiry.h"

namespace whynan {

// Tries the remedies that fit `finding` until one is proved, and writes the results into it. When
// those that should have worked all fail, its confidence goes down by one level.
void verify_fixes(Bench& bench, const History& history, const rules::Inquiry& inquiry,
                  Finding& finding);

}  // namespace whynan
