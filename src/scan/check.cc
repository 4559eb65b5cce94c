#include "whynan/check.h"

#include "report/json.h"
#include "report/terminal.h"
#include "scan/scan.h"

namespace whynan {

struct CheckReport::Contents {
  Report report;
};

Verdict CheckReport::verdict() const { return verdict_of(contents_->report); }

std::string CheckReport::to_json() const { return report::to_json(contents_->report); }

std::string CheckReport::to_text() const { return report::to_terminal(contents_->report, false); }

CheckReport check(const std::vector<std::filesystem::path>& paths, const CheckOptions& options) {
  const auto scanned =
      scan::run({paths.begin(), paths.end()}, {.is_deep = options.deep, .jobs = options.jobs});
  return CheckReport(
      std::make_shared<CheckReport::Contents>(CheckReport::Contents{scan::report_of(*scanned)}));
}

}  // namespace whynan
