#include "blame/load_origin.h"

#include <algorithm>
#include <vector>

namespace whynan::blame {
namespace {

using Stage = LoadOrigin::Stage;

std::string_view last_part(std::string_view name) { return name.substr(name.rfind('.') + 1); }

// A statement's inputs are all the arrays that it names, whole samples included, so the field
// that it carries on is told by its key.
std::vector<ValueId> likely_inputs(const Trace& trace, const Op& op, const Value& output) {
  // In the user's own statement, a number may be a position in the batch as well as in a sample.
  const bool is_position =
      last_part(output.name).find_first_not_of("0123456789") == std::string::npos;
  const bool is_keyed = (output.name.find('.') != std::string::npos || !output.row) &&
                        (!is_position || op.name == "collate");
  std::vector<ValueId> all;
  std::vector<ValueId> same_key;
  for (const Operand& input : op.inputs) {
    all.push_back(input.value);
    if (is_keyed && last_part(input.name) == last_part(output.name) && trace.value(input).row) {
      same_key.push_back(input.value);
    }
  }
  return same_key.empty() ? all : same_key;
}

// Prefers the wanted sample, then any sample, to an array that holds the whole dataset.
std::optional<ValueId> flawed_input(const Trace& trace, const std::vector<ValueId>& inputs,
                                    std::optional<int> row, const Flaw& has_flaw) {
  std::optional<ValueId> best;
  int best_score = -1;
  for (const ValueId id : inputs) {
    const Value& value = trace.value(id);
    const int score = (value.producer ? 1 : 0) + (row && value.row == row ? 1 : 0);
    if (has_flaw(value) && score > best_score) {
      best = id;
      best_score = score;
    }
  }
  return best;
}

Stage stage_of(const Trace& trace, const Op& op, const Value& output,
               const std::vector<ValueId>& inputs) {
  if (!output.row) return Stage::kCollation;
  const bool works_on_an_array = std::ranges::any_of(inputs, [&](ValueId id) {
    const Value& input = trace.value(id);
    return input.producer && input.stats.count > 1;
  });
  return !op.arithmetic_fault.empty() || works_on_an_array ? Stage::kTransform : Stage::kStored;
}

std::optional<LoadOrigin> walk_back(const Trace& trace, ValueId id, std::optional<int> row,
                                    const Flaw& has_flaw) {
  while (true) {
    const Value& value = trace.value(id);
    if (value.row) row = value.row;
    const Op* op = trace.producer_of(id);
    if (!op) return LoadOrigin{Stage::kStored, id, std::nullopt, row};
    if (op->writes_stored) return LoadOrigin{Stage::kInPlace, id, value.producer, row};

    const std::vector<ValueId> inputs = likely_inputs(trace, *op, value);
    const auto earlier = flawed_input(trace, inputs, row, has_flaw);
    if (!earlier) return LoadOrigin{stage_of(trace, *op, value, inputs), id, value.producer, row};
    if (!trace.value(*earlier).producer) {
      // A flaw elsewhere in the dataset's array does not excuse this statement's own arithmetic.
      const bool is_own = !op->arithmetic_fault.empty() && !trace.value(*earlier).has_infinity();
      if (trace.value(*earlier).row) row = trace.value(*earlier).row;
      return LoadOrigin{is_own ? Stage::kTransform : Stage::kStored, is_own ? id : *earlier,
                        value.producer, row};
    }
    id = *earlier;
  }
}

}  // namespace

std::optional<LoadOrigin> load_origin(const Trace& reload, std::string_view field,
                                      std::optional<int> row, const Flaw& has_flaw) {
  std::vector<ValueId> fields;
  for (const ValueId id : reload.targets) {
    if (reload.value(id).name == field) fields.push_back(id);
  }
  const auto flawed = flawed_input(reload, fields, row, has_flaw);
  return flawed ? walk_back(reload, *flawed, row, has_flaw) : std::nullopt;
}

}  // namespace whynan::blame
