#pragma once

#include <cstdint>

#include "finding/report.h"

namespace whynan::diagnose {

// Steps count from the start of the process, so after a resume the optimizer's count is higher.
void add_optimizer_count(ReportData& diagnosis, std::int64_t step, std::int64_t count);

}  // namespace whynan::diagnose
