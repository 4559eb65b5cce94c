#include "investigate/remedies/common.h"

#include <fmt/format.h>

#include <cstdint>
#include <utility>

#include "investigate/op_remedies.h"
#include "investigate/samples.h"
#include "rules/wording.h"

namespace whynan::remedy {

OpId as_written(const Trace& trace, OpId op) { return trace.op(op).forward.value_or(op); }

std::optional<OpId> failing_op(const Inquiry& inquiry) {
  if (!inquiry.origin || !inquiry.origin->op) return {};
  return as_written(inquiry.trace, *inquiry.origin->op);
}

std::optional<OpId> first_arithmetic(const Inquiry& inquiry) {
  if (!inquiry.origin) return {};
  for (const OpId id : inquiry.origin->path) {
    if (!inquiry.trace.op(id).is({OpClass::kMove, OpClass::kCast, OpClass::kSelect})) {
      return as_written(inquiry.trace, id);
    }
  }
  return {};
}

std::optional<Remedy> at(const Inquiry& inquiry, std::optional<OpId> op, OpRemedy make) {
  return op ? make(inquiry.trace, *op) : std::nullopt;
}

std::optional<blame::Rows> blamed_rows(const Inquiry& inquiry) {
  const auto& absurd = inquiry.absurd_data;
  if (!absurd) return inquiry.samples;
  if (absurd->earlier_step || absurd->outlier.rows.empty()) return {};
  return blame::Rows{absurd->value.batch.value_or(0), absurd->outlier.rows};
}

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

std::optional<Remedy> without_valid_samples(const Inquiry& inquiry) {
  std::optional<Remedy> remedy = without_samples(inquiry);
  if (remedy) remedy->objection = "the fault is not the sample's, so another may fail too";
  return remedy;
}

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

}  // namespace whynan::remedy
