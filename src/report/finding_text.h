#pragma once

#include <string>

#include "finding/finding.h"
#include "report/style.h"

namespace whynan::report {

// One finding as a compiler would print it. Places beyond the first few are only counted, so that
// it fits one screen.
std::string finding_text(const Finding& finding, Style style);

}  // namespace whynan::report
