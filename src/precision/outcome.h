#pragma once

#include <vector>

#include "evidence/emulation.h"

// Whether a run's outputs are right. An infinity inside is no failure, and a finite output is no
// success.
namespace whynan::precision {

// The error beyond which a result is wrong. Sound models stay under a third of it.
double tolerance_of(DType dtype);

struct Outcome {
  std::vector<ValueId> wrong{};  // The targets, the worst first.
  double error = 0;              // The largest among the targets that count.
  std::vector<int> rows{};       // The samples that fail; empty if they cannot be told apart.

  bool passes() const { return wrong.empty(); }
};

Outcome outcome_of(const Emulation& run, DType dtype);

}  // namespace whynan::precision
