#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "numeric/tensor_walk.h"
#include "whynan/stats.h"

namespace whynan {

// Neumaier's summation: the rounding error does not grow with the number of terms.
class CompensatedSum {
 public:
  void add(double term) {
    const double next = sum_ + term;
    lost_ += std::abs(sum_) >= std::abs(term) ? (sum_ - next) + term : (term - next) + sum_;
    sum_ = next;
  }

  double value() const { return sum_ + lost_; }

 private:
  double sum_ = 0;
  double lost_ = 0;
};

// Running totals over the elements visited so far.
struct StatsTally {
  static constexpr double kUnset = std::numeric_limits<double>::infinity();
  // Blocks that reach `kHuge` go to `huge_sum`, divided by `kHugeScale`. Neither sum can then
  // overflow in 2^63 terms, and tensors of tiny values lose nothing to the scaling.
  static constexpr double kHuge = 0x1p959;
  static constexpr double kHugeScale = 0x1p64;

  std::int64_t visited = 0;
  std::int64_t nan = 0;
  std::int64_t pos_inf = 0;
  std::int64_t neg_inf = 0;
  std::int64_t zeros = 0;
  std::int64_t first_bad = -1;  // In the order of the visit.
  double min = kUnset;
  double max = -kUnset;
  double min_nonzero_abs = kUnset;
  CompensatedSum sum;
  CompensatedSum huge_sum;
};

// Adds `run` to `tally` with the best SIMD kernel for this CPU. Flush-to-zero must be off.
void tally_run(DType dtype, Run run, StatsTally& tally);

}  // namespace whynan
