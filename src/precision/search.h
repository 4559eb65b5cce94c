#pragma once

#include <vector>

#include "precision/suspect.h"

namespace whynan::precision {

// A suspect without whose nodes in float32 the outputs are wrong.
struct Cause {
  Suspect suspect{};
  Emulation evidence{};  // The run in which all else was mended.
};

struct Diagnosis {
  std::vector<Cause> causes{};  // In the order of the graph.
  Nodes wide{};                 // With these in float32, the outputs are right.
  double error = 0;             // That of the outputs then.
  int trials = 0;
  bool is_mended = false;  // False if even float32 throughout gives other outputs.
};

// Finds every cause of the wrong outputs in `failing`, which is the run of `start`.
//
// All hazards are mended at once, and then whatever amplifies rounding, until the outputs are
// right. One more run for each suspect tells a cause from a harmless infinity.
Diagnosis diagnose(Subject& subject, const Trial& start, const Emulation& failing, DType dtype);

}  // namespace whynan::precision
