#include "diagnose/ignore.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "finding/names.h"

namespace whynan::diagnose {

void ignore(std::span<const std::string> rules, ReportData& report) {
  const Verdict before = verdict_of(report);
  std::set<std::string_view> dropped;
  bool has_ended_reading = false;
  std::erase_if(report.findings, [&](const Finding& finding) {
    const bool is_ignored = std::ranges::any_of(rules, [&](const std::string& rule) {
      return rule == finding.rule->id || rule == kind_of(finding.rule->id);
    });
    if (!is_ignored) return false;
    dropped.insert(finding.rule->id);
    has_ended_reading = has_ended_reading || finding.rule->ends_reading;
    return true;
  });
  if (dropped.empty()) return;
  report.remarks.push_back({"ignored", fmt::format("{}", fmt::join(dropped, ", "))});

  // To ignore why a job ended early does not check the rest of it.
  const bool was_cut_short =
      report.script_exit.value_or(0) != 0 || before == Verdict::kIncomplete ||
      (!report.files && report.steps + report.evaluation_batches == 0) || has_ended_reading;
  if (was_cut_short && verdict_of(report) == Verdict::kHealthy) {
    report.skipped.push_back({"the rest", "what was ignored ended it early", true});
  }
}

}  // namespace whynan::diagnose
