#pragma once

#include <span>

#include "finding/report.h"
#include "rules/step/process.h"

namespace whynan::diagnose {

// Both merges put causes before symptoms before warnings, keep each source's own order within a
// role, and keep one of the findings that differ in nothing but their rank. Failures that
// `--on-nan skip` survived follow the others, in one group for each cause.

// Parts of one process that ran one after another. Their steps add up.
ReportData merge_parts(std::span<const ReportData> parts);

// The process that failed at the earliest step and phase comes first, since a bad value spreads
// from one rank to all. Processes that ran side by side count their steps once.
ReportData merge_processes(std::span<const Process> processes);

}  // namespace whynan::diagnose
