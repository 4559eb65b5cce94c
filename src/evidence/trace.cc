#include "evidence/trace.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace whynan {
namespace {

void require(bool holds, const char* what, std::size_t position) {
  if (!holds) {
    throw std::invalid_argument(std::string("malformed trace: ") + what + " at position " +
                                std::to_string(position));
  }
}

bool is_within(int id, std::size_t count) {
  return id >= 0 && static_cast<std::size_t>(id) < count;
}

}  // namespace

bool Batch::knows_samples(const std::vector<int>& rows) const {
  return !samples.empty() && std::ranges::all_of(rows, [this](int row) {
    return samples.at(static_cast<std::size_t>(row)) >= 0;
  });
}

const Op* Trace::producer_of(ValueId id) const {
  const auto& producer = value(id).producer;
  return producer ? &op(*producer) : nullptr;
}

bool Trace::has_bad_target() const {
  return std::ranges::any_of(targets, [this](ValueId id) { return value(id).is_bad(); });
}

void validate(const Trace& trace) {
  const std::size_t values = trace.values.size();
  for (std::size_t i = 0; i < values; ++i) {
    const Value& value = trace.values[i];
    require(!value.producer || is_within(*value.producer, trace.ops.size()), "unknown producer", i);
    require(!value.batch || is_within(*value.batch, trace.batches.size()), "unknown batch", i);
  }
  for (std::size_t i = 0; i < trace.ops.size(); ++i) {
    const Op& op = trace.ops[i];
    for (const Operand& input : op.inputs) {
      require(is_within(input.value, values), "unknown input", i);
      const auto& producer = trace.value(input).producer;
      require(!producer || is_within(*producer, i), "an input made by a later op", i);
    }
    for (const ValueId output : op.outputs) require(is_within(output, values), "unknown output", i);
    require(!op.forward || is_within(*op.forward, i), "unknown forward op", i);
  }
  for (std::size_t i = 0; i < trace.targets.size(); ++i) {
    require(is_within(trace.targets[i], values), "unknown target", i);
  }
}

}  // namespace whynan
