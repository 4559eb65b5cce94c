#pragma once

#include <string>
#include <string_view>

#include "finding/report.h"

namespace whynan::report {

// A whole page, which runs no script and loads nothing.
std::string to_html(const ReportData& report);

// The same for a notebook to place in a page of its own.
std::string to_html_fragment(const ReportData& report);

}  // namespace whynan::report
