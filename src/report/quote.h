#pragma once

#include <string>

#include "finding/finding.h"

namespace whynan::report {

// An excerpt as it is printed, with the columns to put a marker under.
struct Quote {
  std::string text;
  int mark_column = 0;
  int mark_width = 1;
};

// A line wider than `columns` is cut around the marked part, with `...` at each cut.
// Offsets outside the text are tolerated: the file may have changed since it was loaded.
Quote quote(const Excerpt& excerpt, int columns);

}  // namespace whynan::report
