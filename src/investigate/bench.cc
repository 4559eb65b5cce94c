#include "investigate/bench.h"

#include <algorithm>
#include <set>
#include <string>
#include <utility>

#include "blame/harm.h"

namespace whynan {

Bench::Bench(Subject& subject, const Sighting& sighting) : subject_(subject), sighting_(sighting) {
  if (sighting.harm == Harm::kGradient && sighting.loss_scale && *sighting.loss_scale > 0) {
    // An overflow that a smaller scale cures is the scaler's business; a singularity survives any.
    constexpr double kWellBelowOne = 0x1p-8;
    baseline_.gradient_scale = kWellBelowOne / std::max(*sighting.loss_scale, 1.0);
  }
}

Trace Bench::run(Experiment experiment) {
  const std::set<Change> asked = experiment.changes();
  Trace trace = subject_.run(experiment);
  validate(trace);
  if (!trace.targets.empty() && !std::ranges::includes(experiment.made, asked)) {
    const std::string why = "this framework's adapter cannot make the experiment";
    return {.batches = std::move(trace.batches), .error = why, .gaps = {why}};
  }
  return trace;
}

Outcome Bench::outcome_of(const Trace& trace) const {
  if (!blame::origins_of_harm(trace, sighting_).empty()) return Outcome::kFails;
  return trace.error.empty() ? Outcome::kCured : Outcome::kInconclusive;
}

Outcome Bench::test(Experiment experiment) {
  // An error is told from its ops, and mending addresses values by their place among them.
  experiment.record_ops = sighting_.harm == Harm::kError || !experiment.replace_non_finite.empty();
  return outcome_of(run(experiment));
}

Trial Bench::attempt(Experiment remedy) {
  remedy.record_ops = false;
  remedy.gradient_scale = baseline_.gradient_scale;
  remedy.poison_new_memory = baseline_.poison_new_memory;
  const std::set<Change> asked = remedy.changes();
  const Trial trial = subject_.attempt(remedy);
  return std::ranges::includes(remedy.made, asked) ? trial : Trial{.is_refused = true};
}

}  // namespace whynan
