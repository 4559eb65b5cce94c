#include "investigate/targets.h"

#include <algorithm>
#include <utility>

#include "investigate/samples.h"

namespace whynan {
namespace {

// Resampling a mask of 0 and 1 overshoots a little, which does no harm.
constexpr double kHarmlessExcess = 0.01;

std::optional<OpId> loss_with_invalid_target(const Trace& trace) {
  const auto found = std::ranges::find_if(trace.ops, [](const Op& op) {
    if (!op.violation || !rules::takes_targets(op)) return false;
    const Violation& violation = *op.violation;
    return violation.example < violation.low - kHarmlessExcess ||
           violation.example > violation.high + kHarmlessExcess;
  });
  if (found == trace.ops.end()) return {};
  return static_cast<OpId>(found - trace.ops.begin());
}

// `trace` is what `experiment` gives.
std::optional<rules::AcceptedTarget> accepted_in(Bench& bench, Experiment experiment, Trace trace) {
  const auto loss = loss_with_invalid_target(trace);
  const Operand* target = loss ? trace.op(*loss).operand(OperandRole::kCritical) : nullptr;
  if (!loss || !target) return {};
  const auto is_cured_without = [&](const blame::Rows& suspects) {
    experiment.batch = suspects.batch;
    experiment.rows = rows_without(trace.batch(suspects.batch), suspects);
    const Trace without = bench.run(experiment);
    return without.error.empty() && !loss_with_invalid_target(without);
  };
  std::optional<blame::Rows> samples;
  for (const int batch : blame::batches_behind(trace, target->value)) {
    if (!samples) samples = bisect(trace, batch, is_cured_without);
  }
  return rules::AcceptedTarget{std::move(trace), *loss, samples};
}

}  // namespace

void look_for_accepted_target(Bench& bench, const History& history, rules::Inquiry& inquiry) {
  if (!inquiry.growth && !inquiry.mechanism.comes_from_magnitude()) return;
  if (inquiry.growth && history.upset_step() && history.upset_step() != inquiry.sighting.step) {
    const Experiment revisit{.action = Experiment::Action::kRevisit};
    inquiry.accepted_target = accepted_in(bench, revisit, bench.run(revisit));
    if (inquiry.accepted_target) {
      inquiry.accepted_target->earlier_step = history.upset_step();
      return;
    }
  }
  if (loss_with_invalid_target(inquiry.trace)) {
    inquiry.accepted_target = accepted_in(bench, bench.baseline(), inquiry.trace);
  }
}

}  // namespace whynan
