#pragma once

#include <string_view>

#include "cli/command.h"

namespace whynan::cli {

// Nothing lists every rule, a kind lists its rules, and a rule's id gives its explanation.
// Anything else is refused, with the nearest ids.
Reply explain(std::string_view topic);

}  // namespace whynan::cli
