#pragma once

#include <string>

#include "finding/report.h"
#include "report/style.h"

namespace whynan::report {

// A title over aligned columns. Numbers stand to the right, with four digits.
std::string table_text(const Table& table, Style style);

}  // namespace whynan::report
