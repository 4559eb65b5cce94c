#include "finding/report.h"

#include <algorithm>

#include "finding/names.h"

namespace whynan {
namespace {

// Not so an error that a log ends with: naming that is the very job of a check.
bool leaves_job_undone(std::string_view rule) {
  return kind_of(rule) == "error" && rule != kUnexplainedRule && rule != "error/out-of-memory" &&
         rule != "error/run-crashed" && rule != "error/silent-process";
}

}  // namespace

Verdict verdict_of(const ReportData& report) {
  bool incomplete = std::ranges::any_of(report.skipped, &Skipped::unchecked);
  for (const Finding& finding : report.findings) {
    if (report.is_strict && finding.role == Role::kWarning) return Verdict::kFailing;
    if (leaves_job_undone(finding.rule)) {
      incomplete = true;
    } else if (finding.role != Role::kWarning) {
      return Verdict::kFailing;
    }
  }
  return incomplete ? Verdict::kIncomplete : Verdict::kHealthy;
}

}  // namespace whynan
