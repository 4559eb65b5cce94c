#pragma once

#include <cstdint>
#include <vector>

#include "whynan/stats.h"

// How far a result is from the expected one. Both tensors are row-major and contiguous.
namespace whynan {

struct Difference {
  // An element counts as wrong beyond this share of `scale`.
  static constexpr double kWrongShare = 0.02;

  bool shapes_differ = false;  // Nothing else is then measured.
  std::int64_t count = 0;
  std::int64_t unequal = 0;
  std::int64_t wrong = 0;
  // Unequal pairs with a NaN or an infinity. They are wrong, and are left out of the sums.
  std::int64_t non_finite = 0;
  double scale = 0;  // The largest finite magnitude that was expected.
  double largest = 0;
  double sum = 0;
  double square_sum = 0;
  std::vector<double> row_errors{};  // `error` for each position along the first axis.

  // The largest difference over `scale`. Infinite for another shape or a non-finite pair.
  double error() const;
  // `amount` over `scale`. With a scale of 0, any amount is infinite.
  double relative(double amount) const;
};

Difference compare(const TensorView& expected, const TensorView& result);

// `Difference::error` alone, and much faster. `scale` is that of `expected`. Integers that differ
// at all have the error 1, as neighbouring ids have nothing in common.
double error_between(const TensorView& expected, const TensorView& result, double scale);

}  // namespace whynan
