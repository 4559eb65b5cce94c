#include <algorithm>
#include <array>
#include <utility>

#include "blame/ancestry.h"
#include "investigate/op_remedies.h"
#include "investigate/remedies/common.h"
#include "investigate/stable_forms.h"

namespace whynan::remedy {
namespace {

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

constexpr auto kChoices = std::to_array<Choice>({
    {&rules::kDivisionByZero, for_pole},
    {&rules::kLogOfZero, for_pole},
    {&rules::kMaskLeaks, for_leaking_mask},
    {&rules::kNegativeArgument, for_negative},
    {&rules::kOutsideDomain, for_pole},
    {&rules::kFullyMaskedRow, for_masked_row},
    {&rules::kNoElements, for_no_elements},
    {&rules::kZeroCount, for_zero_count},
    {&rules::kMaskedBranch, for_masked_branch},
    {&rules::kSingularGradient, for_pole},
    {&rules::kTooLarge, for_overflow},
    {&rules::kTooFewDigits, for_rounding},
    {&rules::kLostEpsilon, for_underflow},
    {&rules::kRoundsToZero, for_underflow},
});

}  // namespace

std::span<const Choice> for_ops() { return kChoices; }

}  // namespace whynan::remedy
