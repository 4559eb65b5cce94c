#pragma once

#include <cstddef>

#include "evidence/log_line.h"
#include "evidence/source.h"

namespace whynan::formats {

// The line with the bytes from `begin` to `end` marked. Of a long line, only their surroundings.
Source quote_line(const LogLine& line, std::size_t begin = 0, std::size_t end = 0);

}  // namespace whynan::formats
