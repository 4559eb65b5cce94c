#include "blame/zero_source.h"

#include <algorithm>
#include <variant>

#include "blame/ancestry.h"
#include "numeric/dtype.h"

namespace whynan::blame {
namespace {

using Reason = ZeroSource::Reason;
// The answer, or the value to ask about next.
using Step = std::variant<ZeroSource, ValueId>;

// The largest constant that can still be a guard against zero.
constexpr double kLargestEpsilon = 1e-3;
// Within this factor of a type's smallest number, any weight below 1 may round a value to 0.
constexpr double kFewDigitsLeft = 256;

std::optional<double> constant_of(const Trace& trace, const Operand& operand) {
  const Value& value = trace.value(before_moves(trace, operand.value));
  if (value.provenance != Provenance::kConstant || operand.role == OperandRole::kSetting) return {};
  return value.stats.min;
}

std::optional<double> lost_epsilon(const Trace& trace, const Op& op, DType dtype) {
  for (const Operand& input : op.inputs) {
    const auto constant = constant_of(trace, input);
    if (constant && *constant > 0 && *constant < smallest_positive(dtype)) return constant;
  }
  return {};
}

std::optional<ValueId> input_with_zeros(const Trace& trace, const Op& op) {
  for (const Operand& input : op.inputs) {
    const Value& value = trace.value(input);
    const bool is_selector = op.op_class == OpClass::kSelect && !is_float(value.dtype);
    if (value.stats.zeros > 0 && !is_selector && !constant_of(trace, input)) return input.value;
  }
  return {};
}

// For `1 - p`: why `p` reached exactly 1.
std::optional<ZeroSource> why_one(const Trace& trace, ValueId id) {
  for (const Op* op = trace.producer_of(id); op && !op->inputs.empty();
       op = trace.producer_of(id)) {
    const Value& value = trace.value(id);
    if (value.peak() != 1) break;
    if (op->is({OpClass::kSquash, OpClass::kSoftmax})) {
      return ZeroSource{Reason::kSaturated, id, value.producer};
    }
    if (op->op_class == OpClass::kClamp) {
      for (const Operand& input : op->inputs) {
        const auto bound = constant_of(trace, input);
        if (bound && *bound < 1 && 1 - *bound < kLargestEpsilon) {
          return ZeroSource{Reason::kLostEpsilon, id, value.producer, 1 - *bound};
        }
      }
    } else if (!op->is({OpClass::kMove, OpClass::kCast, OpClass::kSelect, OpClass::kSign,
                        OpClass::kPower, OpClass::kMultiply})) {
      break;
    }
    id = op->inputs.front().value;
  }
  return {};
}

bool sums_a_mask(const Trace& trace, const Op& op) {
  const Value& input = trace.value(op.inputs.front());
  // All zeros may be a mask or a dead signal; a signal is usually squared or weighted first.
  if (input.stats.count > 0 && input.stats.zeros == input.stats.count && is_float(input.dtype)) {
    const Op* producer = trace.producer_of(before_moves(trace, op.inputs.front().value));
    return !producer || producer->is({OpClass::kTest, OpClass::kSelect, OpClass::kFill});
  }
  return input.is_indicator();
}

Step step_back(const Trace& trace, ValueId id) {
  const Value& value = trace.value(id);
  const auto because = [&](Reason reason, double epsilon = 0) {
    return ZeroSource{reason, id, value.producer, epsilon};
  };
  const Op* op = trace.producer_of(id);
  if (!op || op->inputs.empty() || op->op_class == OpClass::kFill) return because(Reason::kGiven);
  const auto earlier = input_with_zeros(trace, *op);
  const auto earlier_or = [&](Reason reason) { return earlier ? Step(*earlier) : because(reason); };

  switch (op->op_class) {
    case OpClass::kSoftmax:
    case OpClass::kSquash:
      return because(Reason::kSaturated);
    case OpClass::kExp:
      return because(trace.value(op->inputs.front()).stats.neg_inf > 0 ? Reason::kCountedNone
                                                                       : Reason::kUnderflowed);
    case OpClass::kAdd:
    case OpClass::kClamp:
      if (const auto epsilon = lost_epsilon(trace, *op, value.dtype)) {
        return because(Reason::kLostEpsilon, *epsilon);
      }
      return earlier_or(op->op_class == OpClass::kAdd ? Reason::kCancelled : Reason::kUnknown);
    case OpClass::kSubtract:
      for (const Operand& input : op->inputs) {
        if (const auto source = why_one(trace, input.value)) return *source;
      }
      return because(Reason::kCancelled);
    case OpClass::kSpread:
      return because(Reason::kCancelled);
    case OpClass::kSum:
    case OpClass::kMean:
      return sums_a_mask(trace, *op) ? because(Reason::kCountedNone) : earlier_or(Reason::kUnknown);
    case OpClass::kCast:
    case OpClass::kMultiply:
    case OpClass::kDivide:
    case OpClass::kPower:
    case OpClass::kProduct:
    case OpClass::kLength:
      return earlier_or(is_float(value.dtype) ? Reason::kUnderflowed : Reason::kUnknown);
    case OpClass::kContract:
      // Zeros among its inputs say nothing about a sum of products, unless there is nothing else.
      for (const Operand& input : op->inputs) {
        const Value& factor = trace.value(input);
        if (factor.stats.zeros == factor.stats.count && factor.producer) return input.value;
        if (factor.peak() > 0 && factor.peak() < smallest_positive(value.dtype) * kFewDigitsLeft) {
          return because(Reason::kUnderflowed);
        }
      }
      return because(Reason::kUnknown);
    case OpClass::kMove:
    case OpClass::kSelect:
    case OpClass::kLookup:
    case OpClass::kSign:
    case OpClass::kRoot:
    case OpClass::kExtreme:
      return earlier_or(Reason::kUnknown);
    default:
      return because(Reason::kUnknown);
  }
}

}  // namespace

ZeroSource zero_source(const Trace& trace, ValueId value) {
  Step step = value;
  while (const ValueId* next = std::get_if<ValueId>(&step)) step = step_back(trace, *next);
  return std::get<ZeroSource>(step);
}

}  // namespace whynan::blame
