#pragma once

#include <optional>
#include <span>

#include "finding/report.h"
#include "rules/error/process.h"

namespace whynan::diagnose {

// The one report of a run, or of a `watch()` block, which has no `ending`. Where no numeric failure
// was found, it says so if the code crashed or if no step was seen.
ReportData conclude(std::span<const Process> processes, const std::optional<Ending>& ending);

// 1 for a failure that was not skipped; otherwise the script's own status if it failed; otherwise 2
// if incomplete, else 0.
int exit_status(const ReportData& report);

}  // namespace whynan::diagnose
