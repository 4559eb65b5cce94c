#pragma once

#include <optional>
#include <span>
#include <string>

#include "finding/finding.h"
#include "rules/step/process.h"

namespace whynan::rules {

// For code that failed in a way that no finding explains. A `watch()` block has no `ending`.
// `seen_before` says what whynan had seen by then.
Finding script_crashed(std::span<const Process> processes, const std::optional<Ending>& ending,
                       std::string seen_before);

}  // namespace whynan::rules
