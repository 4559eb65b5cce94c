#include "whynan/check.h"

#include "report/json.h"
#include "report/terminal.h"
#include "scan/scan.h"

namespace whynan {

struct Report::Contents {
  ReportData report;
};

Verdict Report::verdict() const { return verdict_of(contents_->report); }

std::string Report::to_json() const { return report::to_json(contents_->report); }

std::string Report::to_text() const { return report::to_terminal(contents_->report, false); }

Report check(const std::vector<std::filesystem::path>& paths, const CheckOptions& options) {
  const auto scanned =
      scan::run({paths.begin(), paths.end()}, {.is_deep = options.deep, .jobs = options.jobs});
  return Report(std::make_shared<Report::Contents>(Report::Contents{scan::report_of(*scanned)}));
}

}  // namespace whynan
