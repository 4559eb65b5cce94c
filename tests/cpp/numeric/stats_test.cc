#include "whynan/stats.h"

#include <gtest/gtest.h>
#include <rapidcheck/Assertions.h>

#include <cmath>
#include <limits>
#include <stdexcept>
#include <vector>

#include "numeric/dtype.h"
#include "stats_support.h"

namespace whynan::test {
namespace {

constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

struct Reference {
  Stats stats;
  // Rounding errors in a sum scale with this, not with the mean, which may cancel to nothing.
  double mean_magnitude = 0;
};

Reference reference_for(const TensorView& tensor) {
  Stats expected;
  long double sum = 0;
  long double magnitudes = 0;
  long double finite = 0;
  for (const long double element : elements_of(tensor)) {
    const auto value = static_cast<double>(element);
    if (std::isfinite(value)) {
      expected.min = std::fmin(expected.min, value);
      expected.max = std::fmax(expected.max, value);
      if (value == 0) {
        ++expected.zeros;
      } else {
        expected.min_nonzero_abs = std::fmin(expected.min_nonzero_abs, std::abs(value));
      }
      sum += element;
      magnitudes += std::abs(element);
      finite += 1;
    } else {
      ++(std::isnan(value) ? expected.nan : value > 0 ? expected.pos_inf : expected.neg_inf);
      if (expected.first_bad < 0) expected.first_bad = expected.count;
    }
    ++expected.count;
  }
  expected.mean = static_cast<double>(sum / finite);
  return {expected, static_cast<double>(magnitudes / finite)};
}

void matches_reference(const Tensor& tensor) {
  const auto [expected, mean_magnitude] = reference_for(tensor.view());
  const Stats found = stats(tensor.view());
  RC_ASSERT(found.count == expected.count);
  RC_ASSERT(found.nan == expected.nan);
  RC_ASSERT(found.pos_inf == expected.pos_inf);
  RC_ASSERT(found.neg_inf == expected.neg_inf);
  RC_ASSERT(found.zeros == expected.zeros);
  RC_ASSERT(found.first_bad == expected.first_bad);
  RC_ASSERT(same(found.min, expected.min));
  RC_ASSERT(same(found.max, expected.max));
  RC_ASSERT(same(found.min_nonzero_abs, expected.min_nonzero_abs));
  if (!same(found.mean, expected.mean)) {
    const double tolerance = 1e-14 * mean_magnitude + std::numeric_limits<double>::denorm_min();
    RC_ASSERT(std::abs(found.mean - expected.mean) <= tolerance);
  }
}

TEST(Stats, MatchesTheReferenceOnFloats) {
  for (const DType dtype : kFloatTypes) check_random_tensors(dtype, matches_reference);
}

TEST(Stats, MatchesTheReferenceOnIntegers) {
  for (const DType dtype : kIntegerTypes) check_random_tensors(dtype, matches_reference);
}

TEST(Stats, SummarisesAMixedTensor) {
  const Tensor tensor =
      tensor_of<float>(DType::kF32, {3, -0.0F, kInf, -0.5F, kNan, 0, -kInf, -kNan, 7.5F});
  const Stats found = stats(tensor.view());
  EXPECT_EQ(found.count, 9);
  EXPECT_EQ(found.nan, 2);
  EXPECT_EQ(found.pos_inf, 1);
  EXPECT_EQ(found.neg_inf, 1);
  EXPECT_EQ(found.zeros, 2);
  EXPECT_EQ(found.min, -0.5);
  EXPECT_EQ(found.max, 7.5);
  EXPECT_EQ(found.min_nonzero_abs, 0.5);
  EXPECT_EQ(found.mean, 2);
  EXPECT_EQ(found.first_bad, 2);
}

TEST(Stats, HasNoRangeWithoutFiniteElements) {
  for (const auto& values : {std::vector<float>{}, std::vector<float>(100, kNan)}) {
    const Stats found = stats(tensor_of(DType::kF32, values).view());
    EXPECT_EQ(found.nan, std::ssize(values));
    for (const double field : {found.min, found.max, found.min_nonzero_abs, found.mean}) {
      EXPECT_TRUE(std::isnan(field));
    }
  }
}

TEST(Stats, FindsTheFirstBadElementByRowsNotByAddress) {
  Tensor transposed = tensor_of<float>(DType::kF32, {0, kNan, 2, 3, kInf, 5});
  transposed.shape = {2, 3};
  transposed.strides = {1, 2};
  EXPECT_EQ(stats(transposed.view()).first_bad, 2);
}

TEST(Stats, CountsPastFourBillion) {
  constexpr std::int64_t kMany = std::int64_t{1} << 40;
  Tensor broadcast = tensor_of<float>(DType::kF32, {0, 4, kNan});
  broadcast.shape = {3, kMany};
  broadcast.strides = {1, 0};
  const Stats found = stats(broadcast.view());
  EXPECT_EQ(found.count, 3 * kMany);
  EXPECT_EQ(found.zeros, kMany);
  EXPECT_EQ(found.nan, kMany);
  EXPECT_EQ(found.first_bad, 2 * kMany);
  EXPECT_EQ(found.mean, 2);
}

TEST(Stats, CountsPastTheRangeOfALane) {
  const Tensor zeros = tensor_of(DType::kF16, std::vector<std::uint16_t>(3'000'000, 0x8000));
  const Tensor nans = tensor_of(DType::kF16, std::vector<std::uint16_t>(3'000'000, 0x7e00));
  on_every_target([&] {
    EXPECT_EQ(stats(zeros.view()).zeros, 3'000'000);
    EXPECT_EQ(stats(nans.view()).nan, 3'000'000);
  });
}

TEST(Stats, MeanDoesNotOverflow) {
  constexpr double kMax = std::numeric_limits<double>::max();
  std::vector<double> values(5000, kMax);
  const Tensor constant = tensor_of(DType::kF64, values);
  values.resize(20'000, -kMax);
  const Tensor mixed = tensor_of(DType::kF64, values);
  on_every_target([&] {
    EXPECT_EQ(stats(constant.view()).mean, kMax);
    EXPECT_NEAR(stats(mixed.view()).mean, -kMax / 2, kMax * 1e-14);
  });
}

TEST(Stats, SumsWideIntegersExactly) {
  using Limits = std::numeric_limits<std::int64_t>;
  const Tensor tensor = tensor_of<std::int64_t>(DType::kI64, {Limits::max(), Limits::min()});
  on_every_target([&] { EXPECT_EQ(stats(tensor.view()).mean, -0.5); });
}

TEST(Stats, KeepsSubnormalsUnderFlushToZero) {
  for (const DType dtype : kFloatTypes) {
    Tensor tensor{.dtype = dtype, .shape = {2}};
    tensor.storage.resize(2 * size_of(dtype));
    tensor.storage[0] = std::byte{1};
    tensor.storage[size_of(dtype)] = std::byte{3};
    on_every_target([&] {
      Stats found;
      if (!with_flush_to_zero([&] { found = stats(tensor.view()); })) GTEST_SKIP();
      EXPECT_EQ(found.zeros, 0);
      EXPECT_EQ(found.min_nonzero_abs, smallest_positive(dtype));
      EXPECT_EQ(found.mean, 2 * smallest_positive(dtype));
      EXPECT_EQ(found.max, 3 * smallest_positive(dtype));
    });
  }
}

TEST(Stats, AcceptsAnyNumberOfUnitAxes) {
  Tensor tensor = tensor_of<float>(DType::kF32, {5});
  tensor.shape.assign(200, 1);
  tensor.strides.assign(200, std::numeric_limits<std::int64_t>::min());
  EXPECT_EQ(stats(tensor.view()).mean, 5);
}

TEST(Stats, RejectsMalformedViews) {
  for (const DType dtype : {DType::kF32, DType::kU8}) {
    for (const TensorView& view : malformed_views(dtype)) {
      EXPECT_THROW(stats(view), std::invalid_argument);
    }
  }
}

}  // namespace
}  // namespace whynan::test
