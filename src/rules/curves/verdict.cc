#include "rules/curves/verdict.h"

namespace whynan::rules {

std::vector<CurveVerdict> judge_curves(const std::vector<LoggedRun>& /*runs*/) { return {}; }

}  // namespace whynan::rules
