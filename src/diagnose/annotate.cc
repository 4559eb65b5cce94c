#include "diagnose/annotate.h"

#include <fmt/core.h>

namespace whynan::diagnose {

void add_optimizer_count(ReportData& diagnosis, std::int64_t step, std::int64_t count) {
  if (diagnosis.findings.empty() || count <= step) return;
  Finding& finding = diagnosis.findings.front();
  finding.facts.emplace_back("optimizer_step", count);
  finding.notes.push_back(
      {"step",
       fmt::format("step {} of this run is step {} by the optimizer's own count", step, count)});
}

}  // namespace whynan::diagnose
