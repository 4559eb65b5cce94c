#include "diagnose/ignore.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "finding/names.h"

namespace whynan::diagnose {

void ignore(std::span<const std::string> rules, ReportData& report) {
  const Verdict before = verdict_of(report);
  std::set<std::string> dropped;
  std::erase_if(report.findings, [&](const Finding& finding) {
    const bool is_ignored = std::ranges::any_of(rules, [&](const std::string& rule) {
      return rule == finding.rule || rule == kind_of(finding.rule);
    });
    if (is_ignored) dropped.insert(finding.rule);
    return is_ignored;
  });
  if (dropped.empty()) return;
  report.remarks.push_back({"ignored", fmt::format("{}", fmt::join(dropped, ", "))});

  // To ignore why a job ended early does not check the rest of it.
  const bool was_cut_short = report.script_exit.value_or(0) != 0 ||
                             before == Verdict::kIncomplete ||
                             (!report.files && report.steps + report.evaluation_batches == 0) ||
                             dropped.contains("file/truncated") || dropped.contains("file/corrupt");
  if (was_cut_short && verdict_of(report) == Verdict::kHealthy) {
    report.skipped.push_back({"the rest", "what was ignored ended it early", true});
  }
}

}  // namespace whynan::diagnose
