#pragma once

#include "evidence/target.h"
#include "finding/report.h"

namespace whynan::rules {

// One finding for each op that the target lacks, in the order of the graph.
ReportData judge_target(const TargetSurvey& survey);

}  // namespace whynan::rules
