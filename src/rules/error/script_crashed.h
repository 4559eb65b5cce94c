#pragma once

#include <optional>
#include <span>

#include "finding/finding.h"
#include "rules/error/process.h"
#include "rules/rule_text.h"

namespace whynan::rules {

RuleText script_crashed_text();

// For code that failed while no numeric failure was found. A `watch()` block has no `ending`.
Finding script_crashed(std::span<const Process> processes, const std::optional<Ending>& ending);

}  // namespace whynan::rules
