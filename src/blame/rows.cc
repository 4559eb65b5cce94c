#include "blame/rows.h"

#include <algorithm>
#include <set>

#include "blame/ancestry.h"

namespace whynan::blame {
namespace {

template <class ToRow>
std::vector<int> rows_at(const std::vector<std::int64_t>& positions, ToRow to_row) {
  std::set<int> rows;
  for (const std::int64_t position : positions) rows.insert(static_cast<int>(to_row(position)));
  return {rows.begin(), rows.end()};
}

// A batch that is a list of samples gives each its own tensors.
std::optional<Rows> only_sample_behind(const Trace& trace, ValueId value, int batch) {
  std::set<int> rows;
  for (const ValueId id : ancestors_of(trace, value)) {
    const Value& data = trace.value(id);
    if (data.batch == batch && data.row) rows.insert(*data.row);
  }
  if (rows.size() != 1) return {};
  return Rows{batch, {*rows.begin()}, true};
}

void guess_from_shape(const Value& value, const Positions& positions, int batch, int size,
                      std::vector<Rows>& guesses) {
  const auto add = [&](std::vector<int> rows) {
    if (!rows.empty() && static_cast<int>(rows.size()) < size) {
      guesses.push_back({batch, std::move(rows)});
    }
  };
  const std::size_t rank = std::min(value.shape.size(), positions.size());
  for (std::size_t axis = 0; axis < rank; ++axis) {
    if (value.shape[axis] == size) add(rows_at(positions[axis], std::identity()));
  }
  // The first axis may be the batch flattened with time or heads, in either order.
  if (rank > 0 && value.shape[0] > size && value.shape[0] % size == 0) {
    const std::int64_t each = value.shape[0] / size;
    add(rows_at(positions[0], [&](std::int64_t position) { return position / each; }));
    add(rows_at(positions[0], [&](std::int64_t position) { return position % size; }));
  }
}

}  // namespace

std::vector<int> batches_behind(const Trace& trace, ValueId value) {
  std::vector<int> batches;
  for (const ValueId id : ancestors_of(trace, value)) {
    const auto& batch = trace.value(id).batch;
    if (batch && std::ranges::find(batches, *batch) == batches.end()) batches.push_back(*batch);
  }
  return batches;
}

std::vector<Rows> guess_rows(const Trace& trace, ValueId id, const Positions& positions) {
  const Value& value = trace.value(id);
  if (value.batch && value.batch_axis) {
    const auto axis = static_cast<std::size_t>(*value.batch_axis);
    if (axis < positions.size() && !positions[axis].empty()) {
      return {Rows{*value.batch, rows_at(positions[axis], std::identity()), true}};
    }
  }
  std::vector<Rows> guesses;
  const std::vector<int> batches = batches_behind(trace, id);
  for (const int batch : batches) {
    const int size = trace.batch(batch).size;
    if (size == 1 && batches.size() == 1) return {Rows{batch, {0}, true}};
    if (const auto only = only_sample_behind(trace, id, batch)) return {*only};
    if (size > 1) guess_from_shape(value, positions, batch, size, guesses);
  }
  return guesses;
}

}  // namespace whynan::blame
