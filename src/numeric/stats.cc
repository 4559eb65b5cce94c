#include "whynan/stats.h"

#include <algorithm>
#include <cfenv>

#include "numeric/dtype.h"
#include "numeric/stats_tally.h"
#include "numeric/tensor_walk.h"

namespace whynan {
namespace {

// Training code may turn on flush-to-zero, which would drop subnormals from the results.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }
  DefaultFloatEnvironment(const DefaultFloatEnvironment&) = delete;
  DefaultFloatEnvironment& operator=(const DefaultFloatEnvironment&) = delete;

 private:
  std::fenv_t saved_{};
};

// The main pass follows memory, where the first bad element of a permuted or flipped tensor need
// not be the first by rows. Only such a tensor, and only a bad one, is read again up to there.
std::int64_t first_bad_by_rows(const TensorView& tensor) {
  TensorWalk walk(tensor, TensorWalk::Order::kRowMajor);
  StatsTally tally;
  for (Run run = walk.next(); run.count > 0 && tally.first_bad < 0; run = walk.next()) {
    tally_run(tensor.dtype, run, tally);
  }
  return tally.first_bad;
}

double mean_of(const StatsTally& tally, std::int64_t finite) {
  const auto count = static_cast<double>(finite);
  const double mean =
      tally.sum.value() / count + tally.huge_sum.value() / count * StatsTally::kHugeScale;
  // Rounding may step just outside the range, which at the top of float64 is infinity.
  return std::clamp(mean, tally.min, tally.max);
}

// Not inlined, so that the compiler cannot move its arithmetic across a change of environment.
[[gnu::noinline]] Stats summarise(const TensorView& tensor) {
  TensorWalk walk(tensor, TensorWalk::Order::kMemory);
  StatsTally tally;
  for (Run run = walk.next(); run.count > 0; run = walk.next()) tally_run(tensor.dtype, run, tally);

  Stats result{.count = walk.count(),
               .nan = tally.nan * walk.repeats(),
               .pos_inf = tally.pos_inf * walk.repeats(),
               .neg_inf = tally.neg_inf * walk.repeats(),
               .zeros = tally.zeros * walk.repeats()};
  const std::int64_t finite = tally.visited - tally.nan - tally.pos_inf - tally.neg_inf;
  if (finite > 0) {
    result.min = tally.min;
    result.max = tally.max;
    result.mean = mean_of(tally, finite);
  }
  if (finite > tally.zeros) result.min_nonzero_abs = tally.min_nonzero_abs;
  if (tally.first_bad >= 0) {
    const std::int64_t visit = walk.is_row_major() ? tally.first_bad : first_bad_by_rows(tensor);
    result.first_bad = position_of_visit(tensor, visit);
  }
  return result;
}

}  // namespace

Stats stats(const TensorView& tensor) {
  if (!is_float(tensor.dtype)) return summarise(tensor);
  const DefaultFloatEnvironment environment;
  return summarise(tensor);
}

}  // namespace whynan
