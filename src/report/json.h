#pragma once

#include <string>
#include <string_view>

#include "finding/report.h"

namespace whynan::report {

// Strict JSON that ends with a line break. Non-finite numbers become "nan", "inf" and "-inf", and
// bytes that are not UTF-8 become escapes such as `\xe9`.
std::string to_json(const ReportData& report);

// The same on one line, with the curves of the findings: for another process, or a capsule.
std::string to_json_with_curves(const ReportData& report);

using RuleWithId = const Rule* (*)(std::string_view id);

// Reads back all that either wrote.
// Throws std::invalid_argument, naming the place, for anything that is not such a report.
ReportData from_json(std::string_view text, RuleWithId rule_with_id);

}  // namespace whynan::report
