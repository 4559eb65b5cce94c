#include "investigate/remedies.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "blame/ancestry.h"
#include "investigate/op_remedies.h"
#include "investigate/samples.h"
#include "investigate/stable_forms.h"
#include "rules/wording.h"

namespace whynan {
namespace {

using rules::Inquiry;

// The op that the program wrote, for one that may be a part of its derivative.
OpId as_written(const Trace& trace, OpId op) { return trace.op(op).forward.value_or(op); }

std::optional<OpId> failing_op(const Inquiry& inquiry) {
  if (!inquiry.origin || !inquiry.origin->op) return {};
  return as_written(inquiry.trace, *inquiry.origin->op);
}

// The first op that computes with the bad value, and does not merely carry it.
std::optional<OpId> first_arithmetic(const Inquiry& inquiry) {
  if (!inquiry.origin) return {};
  for (const OpId id : inquiry.origin->path) {
    if (!inquiry.trace.op(id).is({OpClass::kMove, OpClass::kCast, OpClass::kSelect})) {
      return as_written(inquiry.trace, id);
    }
  }
  return {};
}

using OpRemedy = std::optional<Remedy> (*)(const Trace&, OpId);

std::optional<Remedy> at(const Inquiry& inquiry, std::optional<OpId> op, OpRemedy make) {
  return op ? make(inquiry.trace, *op) : std::nullopt;
}

std::optional<blame::Rows> blamed_rows(const Inquiry& inquiry) {
  const auto& absurd = inquiry.absurd_data;
  if (!absurd) return inquiry.samples;
  if (absurd->earlier_step || absurd->outlier.rows.empty()) return {};
  return blame::Rows{absurd->value.batch.value_or(0), absurd->outlier.rows};
}

// Call it only where the sample is at fault. When most of a batch fails, the fault is the data's as
// a whole, or the program's.
std::optional<Remedy> without_samples(const Inquiry& inquiry) {
  const auto blamed = blamed_rows(inquiry);
  if (!blamed || blamed->rows.empty()) return {};
  const Batch& batch = inquiry.trace.batch(blamed->batch);
  const bool is_alone = batch.size == 1;
  if (!is_alone && std::cmp_greater(2 * blamed->rows.size(), batch.size)) return {};
  return Remedy{
      .action = "leave out " + rules::name_samples(batch, blamed->rows),
      .experiment = {.batch = blamed->batch,
                     .rows = is_alone ? std::vector{kOtherSample} : rows_without(batch, *blamed)},
      // The other sample may have the same flaw, and targets of varying length cannot be swapped.
      .tests_the_diagnosis = !is_alone && blamed->is_certain};
}

// For a sample that is valid, and that the program has to cope with.
std::optional<Remedy> without_valid_samples(const Inquiry& inquiry) {
  std::optional<Remedy> remedy = without_samples(inquiry);
  if (remedy) remedy->objection = "the fault is not the sample's, so another may fail too";
  return remedy;
}

// For a value that is out of a range, where the range may be what is wrong.
std::optional<Remedy> without_rare_samples(const Inquiry& inquiry) {
  constexpr std::int64_t kRare = 32;
  std::optional<Remedy> remedy = without_samples(inquiry);
  const auto blamed = blamed_rows(inquiry);
  if (!remedy || !blamed) return {};
  const std::int64_t seen = (inquiry.sighting.step + 1) * inquiry.trace.batch(blamed->batch).size;
  if (seen < kRare * std::ssize(blamed->rows)) {
    remedy->objection = "too few samples were seen to tell that this is an exception";
  }
  return remedy;
}

bool comes_from_samples_alone(const Trace& trace, ValueId value) {
  return !blame::depends_on(trace, value, Provenance::kParameter) &&
         std::ranges::any_of(blame::ancestors_of(trace, value),
                             [&](ValueId id) { return trace.value(id).batch.has_value(); });
}

// What decided that `op` has nothing to reduce: its targets, or the mask of the first selection.
std::optional<ValueId> selector_of(const Trace& trace, const Op& op) {
  if (const Operand* targets = op.operand(OperandRole::kCritical)) return targets->value;
  if (op.inputs.empty()) return {};
  std::optional<ValueId> selector;
  for (const ValueId id : blame::ancestors_of(trace, op.inputs.front().value)) {
    if (trace.value(id).stats.count > 0) continue;
    const Op* maker = trace.producer_of(id);
    selector = maker && !maker->inputs.empty() ? maker->inputs.back().value : id;
  }
  return selector;
}

// A sample that is a batch of its own, and holds no target, leaves no gradient under any guard.
bool is_lone_and_empty(const Inquiry& inquiry, std::optional<ValueId> selector) {
  return selector && inquiry.samples && inquiry.trace.batch(inquiry.samples->batch).size == 1 &&
         comes_from_samples_alone(inquiry.trace, *selector);
}

std::optional<Remedy> stable_formula(const Inquiry& inquiry) {
  std::vector<OpId> suspects;
  if (const auto op = failing_op(inquiry)) suspects.push_back(*op);
  const auto& zero = inquiry.mechanism.zero;
  if (zero && zero->op) suspects.push_back(*zero->op);
  return stable_form(inquiry.trace, suspects);
}

std::optional<Remedy> widen_step(const Inquiry& inquiry) {
  if (!inquiry.wider_type_cures) return {};
  return Remedy{.action = "run the step in float32", .experiment = {.widen = true}};
}

Remedy optimizer_epsilon(const Inquiry& inquiry) {
  const auto& targets = inquiry.trace.targets;
  const double eps =
      guard_epsilon(targets.empty() ? DType::kF32 : inquiry.trace.value(targets.front()).dtype);
  return {.action = fmt::format("give {} `eps={}`", inquiry.sighting.optimizer, eps),
          .experiment = {.optimizer_settings = {{"eps", eps}}}};
}

bool is_in_optimizer(const Inquiry& inquiry) {
  return inquiry.sighting.harm == Harm::kWeights &&
         inquiry.sighting.optimizer_settings.contains("eps");
}

void for_bad_data(const Inquiry& inquiry, Remedies& remedies) {
  const auto blamed = blamed_rows(inquiry);
  // Several in one batch are gaps that belong to the dataset, and no accident.
  const bool are_common = blamed && blamed->rows.size() > 2;
  if (!are_common) offer(remedies, without_samples(inquiry));
  offer(remedies, at(inquiry, first_arithmetic(inquiry), zero_non_finite));
  if (are_common) offer(remedies, without_samples(inquiry));
}

void for_bad_sample(const Inquiry& inquiry, Remedies& remedies) {
  offer(remedies, without_samples(inquiry));
}

void for_bad_index(const Inquiry& inquiry, Remedies& remedies) {
  offer(remedies, without_rare_samples(inquiry));
}

void for_bad_target(const Inquiry& inquiry, Remedies& remedies) {
  const auto op = failing_op(inquiry);
  if (!op) return;
  const Op& loss = inquiry.trace.op(*op);
  offer(remedies, count_targets_from_zero(inquiry.trace, *op));
  const double id = loss.violation ? loss.violation->example : 0;
  if (loss.op_class == OpClass::kClassLoss && (id == -1 || id == 255)) {
    remedies.push_back(set_argument(inquiry.trace, *op, "ignore_index", id, rules::number(id)));
    remedies.back().action += ", if that id means \"unlabelled\"";
  }
  offer(remedies, without_rare_samples(inquiry));
}

void for_no_alignment(const Inquiry& inquiry, Remedies& remedies) {
  if (const auto op = failing_op(inquiry)) {
    remedies.push_back(set_argument(inquiry.trace, *op, "zero_infinity", 1, "True"));
  }
  offer(remedies, without_samples(inquiry));
}

void for_transform(const Inquiry& inquiry, Remedies& remedies) {
  const auto& reloading = inquiry.reloading;
  if (!reloading || !reloading->origin || !reloading->origin->op) return;
  if (reloading->took_other_randomness) return;  // The batch as it was cannot be made again.
  const auto blamed = blamed_rows(inquiry);
  const OpId statement = *reloading->origin->op;
  const Op& op = reloading->trace.op(statement);
  if (inquiry.handed_in()) remedies = guards_of_statement(reloading->trace, statement);
  // What follows may well need the transform.
  remedies.push_back({.action = "leave out " + op.transform,
                      .experiment = {.without_transform = op.source},
                      .tests_the_diagnosis = false});
  for (Remedy& remedy : remedies) remedy.experiment.batch = blamed ? blamed->batch : 0;
}

void for_pole(const Inquiry& inquiry, Remedies& remedies) {
  offer(remedies, stable_formula(inquiry));
  offer(remedies, at(inquiry, failing_op(inquiry), guard));
}

void for_negative(const Inquiry& inquiry, Remedies& remedies) {
  const auto& operand = inquiry.mechanism.operand;
  if (!operand) return;
  const Trace& trace = inquiry.trace;
  // A clamp would only hide a value that is wrong before the model has touched it.
  const bool is_in_data =
      !blame::depends_on(trace, *operand, Provenance::kParameter) && !inquiry.is_rounding_residue();
  if (auto remedy = is_in_data ? without_rare_samples(inquiry) : std::nullopt) {
    remedy->action += ", if the negative value is a mistake in the data";
    remedies.push_back(std::move(*remedy));
  }
  offer(remedies, at(inquiry, failing_op(inquiry), guard));
}

void for_masked_branch(const Inquiry& inquiry, Remedies& remedies) {
  offer(remedies, inquiry.handed_in() ? at(inquiry, first_arithmetic(inquiry), zero_non_finite)
                                      : at(inquiry, failing_op(inquiry), guard));
}

void for_leaking_mask(const Inquiry& inquiry, Remedies& remedies) {
  if (!inquiry.origin || inquiry.origin->path.empty()) return;
  const OpId harmful = inquiry.origin->turn.value_or(inquiry.origin->path.back());
  offer(remedies, make_mask_finite(inquiry.trace, as_written(inquiry.trace, harmful)));
}

void for_masked_row(const Inquiry& inquiry, Remedies& remedies) {
  for_leaking_mask(inquiry, remedies);
  offer(remedies, without_valid_samples(inquiry));
}

void for_no_elements(const Inquiry& inquiry, Remedies& remedies) {
  const auto op = failing_op(inquiry);
  if (!op) return;
  const Op& reduction = inquiry.trace.op(*op);
  if (reduction.op_class == OpClass::kSpread) {
    remedies.push_back(set_argument(inquiry.trace, *op, "correction", 0, "0"));
    return;
  }
  if (is_lone_and_empty(inquiry, selector_of(inquiry.trace, reduction))) {
    offer(remedies, without_samples(inquiry));
  }
  offer(remedies, guard_mean(inquiry.trace, *op));
}

void for_zero_count(const Inquiry& inquiry, Remedies& remedies) {
  offer(remedies, at(inquiry, failing_op(inquiry), divide_by_at_least_one));
  offer(remedies, is_lone_and_empty(inquiry, inquiry.mechanism.operand)
                      ? without_samples(inquiry)
                      : without_valid_samples(inquiry));
}

void for_underflow(const Inquiry& inquiry, Remedies& remedies) {
  if (is_in_optimizer(inquiry)) {
    remedies.push_back(optimizer_epsilon(inquiry));
    return;
  }
  for_pole(inquiry, remedies);
  offer(remedies, widen_step(inquiry));
}

void for_overflow(const Inquiry& inquiry, Remedies& remedies) {
  const auto op = failing_op(inquiry);
  if (!op || inquiry.sighting.harm == Harm::kWeights) return;
  offer(remedies, stable_formula(inquiry));
  if (inquiry.wider_type_cures) offer(remedies, widen_op(inquiry.trace, *op));
  offer(remedies, widen_step(inquiry));
  // The square of an exponential overflows before the exponential does.
  std::vector<OpId> chain = inquiry.climb().value_or(blame::Climb{}).ops;
  chain.push_back(*op);
  const auto exp = std::find_if(chain.rbegin(), chain.rend(), [&](OpId id) {
    return inquiry.trace.op(id).op_class == OpClass::kExp && !inquiry.trace.op(id).forward;
  });
  if (exp != chain.rend()) offer(remedies, guard(inquiry.trace, *exp));
}

void for_rounding(const Inquiry& inquiry, Remedies& remedies) {
  offer(remedies, widen_step(inquiry));
}

void for_carried_state(const Inquiry& inquiry, Remedies& remedies) {
  for (const OpId id : inquiry.climb().value_or(blame::Climb{}).ops) {
    if (inquiry.trace.op(id).is({OpClass::kMove, OpClass::kCast})) continue;
    offer(remedies, bound_largest_operand(inquiry.trace, id));
    return;
  }
  offer(remedies, at(inquiry, failing_op(inquiry), bound_largest_operand));
}

void for_statistics(const Inquiry& /*inquiry*/, Remedies& remedies) {
  remedies.push_back({.action = "let the BatchNorm layers use the statistics of the batch",
                      .experiment = {.use_batch_statistics = true}});
}

void for_batch_of_one(const Inquiry& inquiry, Remedies& remedies) {
  if (inquiry.sighting.harm != Harm::kError) return;
  remedies.push_back({.action = "put the BatchNorm layers in evaluation mode for a batch of one",
                      .experiment = {.use_running_statistics = true}});
}

void for_absurd_weight(const Inquiry& inquiry, Remedies& remedies) {
  constexpr double kBeyondAnyTrained = 1e6;
  const auto climb = inquiry.climb();
  if (!climb) return;
  const Value& weight = inquiry.trace.value(climb->foot);
  remedies.push_back(
      {.action = fmt::format("initialise `{}`, and any other such tensor", weight.name),
       .experiment = {.initialise_bad_state = true,
                      .absurd_weight = std::min(weight.peak(), kBeyondAnyTrained)}});
}

void for_bad_state(const Inquiry& inquiry, Remedies& remedies) {
  const Value* value = inquiry.handed_in();
  if (!value) return;
  const bool is_optimizers = value->provenance == Provenance::kOptimizerState;
  remedies.push_back(
      {.action = is_optimizers
                     ? "start with a fresh optimizer"
                     : fmt::format("initialise `{}`, and any other such tensor", value->name),
       .experiment = {.initialise_bad_state = true}});
}

void for_setting(const Inquiry& inquiry, Remedies& remedies) {
  const auto op = failing_op(inquiry);
  if (is_in_optimizer(inquiry)) {
    if (inquiry.sighting.optimizer_settings.at("eps") <= 0) {
      remedies.push_back(optimizer_epsilon(inquiry));
    }
  } else if (op && inquiry.trace.op(*op).operand(OperandRole::kEpsilon) && !inquiry.growth) {
    remedies.push_back(set_argument(inquiry.trace, *op, "eps", 1e-5, "1e-05"));
    remedies.back().is_complete = true;
  }
}

struct Choice {
  std::string_view rule;
  void (*add)(const Inquiry&, Remedies&);
};

constexpr auto kChoices = std::to_array<Choice>({
    {"config/invalid-setting", for_setting},
    {"domain/division-by-zero", for_pole},
    {"domain/log-of-zero", for_pole},
    {"domain/mask-leaks", for_leaking_mask},
    {"domain/negative-argument", for_negative},
    {"domain/out-of-range", for_pole},
    {"empty/fully-masked-row", for_masked_row},
    {"empty/no-elements", for_no_elements},
    {"empty/zero-count", for_zero_count},
    {"gradient/masked-branch", for_masked_branch},
    {"gradient/singular", for_pole},
    {"input/absurd-value", for_bad_sample},
    {"input/non-finite", for_bad_data},
    {"label/masked-target", for_bad_sample},
    {"label/no-alignment", for_no_alignment},
    {"label/out-of-range", for_bad_target},
    {"limit/index-out-of-range", for_bad_index},
    {"norm/degenerate-batch", for_batch_of_one},
    {"norm/frozen-statistics", for_statistics},
    {"norm/non-finite-statistics", for_bad_state},
    {"norm/stale-statistics", for_statistics},
    {"overflow/carried-state", for_carried_state},
    {"overflow/too-large", for_overflow},
    {"rounding/too-few-digits", for_rounding},
    {"transform/invalid-output", for_transform},
    {"transform/non-finite-output", for_transform},
    {"underflow/lost-epsilon", for_underflow},
    {"underflow/rounds-to-zero", for_underflow},
    {"weights/absurd", for_absurd_weight},
    {"weights/non-finite", for_bad_state},
    {"weights/optimizer-state", for_bad_state},
});

}  // namespace

Remedies remedies_for(std::string_view rule, const Inquiry& inquiry) {
  Remedies remedies;
  const auto* choice = std::ranges::find(kChoices, rule, &Choice::rule);
  const bool is_from_earlier_step = inquiry.absurd_data && inquiry.absurd_data->earlier_step;
  if (choice == kChoices.end() || !inquiry.origin || is_from_earlier_step) return remedies;
  choice->add(inquiry, remedies);
  // No remedy undoes what earlier updates did to the weights, or mends a second fault.
  for (Remedy& remedy : remedies) {
    remedy.tests_the_diagnosis &= !inquiry.growth && !inquiry.has_rival_origins;
  }
  return remedies;
}

}  // namespace whynan
