#pragma once

#include <vector>

#include "evidence/log_line.h"
#include "evidence/log_messages.h"

namespace whynan::formats {

// Adds the settings that a line near the start of a log prints, if whynan has a use for them. The
// first value of each counts.
void read_settings(const LogLine& line, std::vector<LoggedSetting>& settings);

}  // namespace whynan::formats
