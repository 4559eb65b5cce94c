#pragma once

#include "formats/logs/text_log.h"
#include "scan/results.h"

namespace whynan::scan {

// Keeps what was read for the post-mortem, which judges all logs together.
void keep_log(const Input& input, formats::LogRead read, Results& results);

}  // namespace whynan::scan
