#pragma once

#include "scan/input.h"
#include "scan/results.h"

namespace whynan::bindings {

// What a reader that Python lends is handed. It is valid only during that call.
struct Scanning {
  const scan::Input& input;
  scan::Results& results;
};

}  // namespace whynan::bindings
