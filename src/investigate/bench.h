#pragma once

#include "evidence/sighting.h"
#include "investigate/experiment.h"

namespace whynan {

enum class Outcome { kFails, kCured, kInconclusive };

// A subject with the failure that is being asked about. Every experiment starts from `baseline`.
class Bench {
 public:
  Bench(Subject& subject, const Sighting& sighting);

  const Sighting& sighting() const { return sighting_; }
  Experiment& baseline() { return baseline_; }

  // Throws std::invalid_argument if the subject returns a malformed trace.
  Trace run(Experiment experiment);
  Outcome outcome_of(const Trace& trace) const;
  // Runs `experiment` as cheaply as its outcome allows.
  Outcome test(Experiment experiment);
  // Tries the changes of `remedy` on top of the baseline.
  Trial attempt(Experiment remedy);

 private:
  Subject& subject_;
  const Sighting& sighting_;
  Experiment baseline_;
};

}  // namespace whynan
