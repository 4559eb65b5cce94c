#include "finding/report.h"

#include <algorithm>

namespace whynan {
Verdict verdict_of(const ReportData& report) {
  bool incomplete = std::ranges::any_of(report.skipped, &Skipped::unchecked);
  for (const Finding& finding : report.findings) {
    if (report.is_strict && finding.role == Role::kWarning) return Verdict::kFailing;
    if (finding.rule->leaves_job_undone) {
      incomplete = true;
    } else if (finding.role != Role::kWarning) {
      return Verdict::kFailing;
    }
  }
  return incomplete ? Verdict::kIncomplete : Verdict::kHealthy;
}

}  // namespace whynan
