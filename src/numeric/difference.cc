#include "numeric/difference.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "numeric/dtype.h"
#include "numeric/element.h"
#include "numeric/rounding.h"
#include "numeric/tensor_walk.h"

namespace whynan {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// A longer first axis is no batch.
constexpr std::int64_t kMostRows = 1 << 16;

const char* bytes_at(const TensorView& tensor, std::int64_t index) {
  return static_cast<const char*>(tensor.data) +
         static_cast<std::size_t>(index) * size_of(tensor.dtype);
}

double element_at(const TensorView& tensor, std::int64_t index) {
  if (tensor.dtype == DType::kF32) return static_cast<const float*>(tensor.data)[index];
  return load_element(bytes_at(tensor, index), tensor.dtype);
}

double gap_at(const TensorView& expected, const TensorView& result, std::int64_t index) {
  const double wanted = element_at(expected, index);
  const double got = element_at(result, index);
  if (std::isnan(wanted) || std::isnan(got)) {
    return std::isnan(wanted) && std::isnan(got) ? 0 : kInfinity;
  }
  if (wanted != got) return std::abs(wanted - got);
  // Integers beyond 2^53 may differ and still be one double.
  const bool are_integers = expected.dtype == result.dtype && !is_float(expected.dtype);
  return are_integers && std::memcmp(bytes_at(expected, index), bytes_at(result, index),
                                     size_of(expected.dtype)) != 0
             ? 1
             : 0;
}

}  // namespace

double Difference::relative(double amount) const {
  if (shapes_differ || non_finite > 0) return kInfinity;
  if (amount == 0) return 0;
  return scale > 0 ? amount / scale : kInfinity;
}

double Difference::error() const { return relative(largest); }

Difference compare(const TensorView& expected, const TensorView& result) {
  if (!std::ranges::equal(expected.shape, result.shape)) return {.shapes_differ = true};
  const Stats summary = stats(expected);
  Difference difference{.count = summary.count};
  if (summary.count == 0) return difference;
  if (!std::isnan(summary.max)) difference.scale = std::max(-summary.min, summary.max);

  const bool has_rows = !expected.shape.empty() && expected.shape[0] <= kMostRows;
  const std::int64_t rows = has_rows ? expected.shape[0] : 1;
  const std::int64_t width = summary.count / rows;
  const double bound = Difference::kWrongShare * difference.scale;
  for (std::int64_t row = 0; row < rows; ++row) {
    double worst = 0;
    for (std::int64_t index = row * width; index < (row + 1) * width; ++index) {
      const double gap = gap_at(expected, result, index);
      if (gap == 0) continue;
      worst = std::max(worst, gap);
      ++difference.unequal;
      difference.wrong += gap > bound ? 1 : 0;
      if (std::isinf(gap)) {
        ++difference.non_finite;
        continue;
      }
      difference.largest = std::max(difference.largest, gap);
      difference.sum += gap;
      difference.square_sum += gap * gap;
    }
    if (has_rows) difference.row_errors.push_back(worst == 0 ? 0 : worst / difference.scale);
  }
  return difference;
}

double error_between(const TensorView& expected, const TensorView& result, double scale) {
  if (!std::ranges::equal(expected.shape, result.shape)) return kInfinity;
  if (expected.data == result.data) return 0;
  if (!is_float(expected.dtype)) return compare(expected, result).unequal > 0 ? 1 : 0;
  if (expected.dtype != DType::kF32 || result.dtype != DType::kF32) {
    return compare(expected, result).error();
  }
  const auto count = static_cast<std::size_t>(checked_count(expected));
  return Difference{.scale = scale}.relative(
      largest_gap({static_cast<const float*>(expected.data), count},
                  {static_cast<const float*>(result.data), count}));
}

}  // namespace whynan
