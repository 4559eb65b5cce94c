#pragma once

#include <span>
#include <string>

#include "finding/report.h"

namespace whynan::diagnose {

// Drops the findings of these rules or kinds, and says so in a remark.
void ignore(std::span<const std::string> rules, ReportData& report);

}  // namespace whynan::diagnose
