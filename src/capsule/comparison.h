#pragma once

#include <map>
#include <span>
#include <string>

#include "capsule/capsule.h"

namespace whynan::capsule {

// The report of a replay that gave `results`, one for each op until one raised, on a machine with
// `environment`. It has the saved findings if the failure came back, and otherwise a warning.
ReportData compare(const Capsule& capsule, std::span<const OpResult> results,
                   const std::map<std::string, std::string>& environment);

}  // namespace whynan::capsule
