#include "stats_support.h"

#include <gtest/gtest.h>
#include <hwy/targets.h>
#include <rapidcheck.h>
#include <rapidcheck/detail/TestListenerAdapter.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <random>
#include <sstream>

#include "numeric/dtype.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace whynan::test {
namespace {

using Random = std::mt19937_64;

int fraction_bits_of(DType dtype) {
  if (dtype == DType::kF64) return 52;
  if (dtype == DType::kF32) return 23;
  return dtype == DType::kF16 ? 10 : 7;
}

std::uint64_t sign_bit_of(DType dtype) { return std::uint64_t{1} << (8 * size_of(dtype) - 1); }

long double decode_float(DType dtype, std::uint64_t bits) {
  const int fraction_bits = fraction_bits_of(dtype);
  const std::uint64_t sign = sign_bit_of(dtype);
  const std::uint64_t unit = std::uint64_t{1} << fraction_bits;
  const auto top = static_cast<int>((sign - 1) >> fraction_bits);
  const auto exponent = static_cast<int>((bits & (sign - 1)) >> fraction_bits);
  const std::uint64_t fraction = bits % unit;
  long double value = fraction == 0 ? HUGE_VALL : std::numeric_limits<long double>::quiet_NaN();
  if (exponent != top) {
    value = std::ldexp(static_cast<long double>(exponent == 0 ? fraction : unit + fraction),
                       std::max(exponent, 1) - top / 2 - fraction_bits);
  }
  return (bits & sign) != 0 ? -value : value;
}

long double decode(DType dtype, const std::byte* element) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, element, size_of(dtype));
  if (is_float(dtype)) return decode_float(dtype, bits);
  if (dtype == DType::kBool) return bits == 0 ? 0 : 1;
  const std::uint64_t sign = name_of(dtype).starts_with("int") ? sign_bit_of(dtype) : 0;
  return static_cast<long double>(bits & ~sign) - static_cast<long double>(bits & sign);
}

std::int64_t below(Random& random, std::int64_t limit) {
  return static_cast<std::int64_t>(random() % static_cast<std::uint64_t>(limit));
}

// Draws the elements of one tensor: a band of magnitudes, with edge cases at some rate.
class ElementSource {
 public:
  ElementSource(DType dtype, Random& random) : random_(random), sign_(sign_bit_of(dtype)) {
    limit_ = sign_;
    edges_ = {0, 0, 1, sign_ - 1};
    if (is_float(dtype)) {
      const std::uint64_t normal = std::uint64_t{1} << fraction_bits_of(dtype);
      limit_ = sign_ - normal;
      edges_ = {0, 0, 1, normal - 1, normal, limit_ - 1};
      if (below(random, 2) == 0) edges_.insert(edges_.end(), {limit_, limit_ + 1, sign_ - 1});
    }
    band_ = std::max<std::uint64_t>(limit_ >> below(random, 14), 1);
    const std::uint64_t starts[] = {0, limit_ - band_, random() % (limit_ - band_ + 1)};
    start_ = starts[below(random, 3)];
    const std::int64_t periods[] = {1, 4, 100, 3000, 1'000'000};
    edge_period_ = periods[below(random, 5)];
    negative_in_two_ = below(random, 3);
  }

  std::uint64_t next() {
    const std::uint64_t sign = below(random_, 2) < negative_in_two_ ? sign_ : 0;
    if (below(random_, edge_period_) == 0) return sign | edges_[random_() % edges_.size()];
    return sign | (start_ + random_() % band_);
  }

 private:
  Random& random_;
  std::uint64_t sign_;
  std::uint64_t limit_;
  std::uint64_t band_;
  std::uint64_t start_;
  std::int64_t edge_period_;
  std::int64_t negative_in_two_;
  std::vector<std::uint64_t> edges_;
};

// Mostly small, but often with one axis long enough to span several blocks and buffers.
std::vector<std::int64_t> random_shape(Random& random) {
  std::vector<std::int64_t> shape(below(random, 5));
  std::int64_t count = 1;
  for (auto& size : shape) {
    size = below(random, 40) == 0 ? 0 : 1 + below(random, 5);
    count *= std::max<std::int64_t>(size, 1);
  }
  if (!shape.empty() && below(random, 3) > 0) {
    const std::int64_t target = below(random, 4) == 0 ? 12'000 : 300;
    shape[random() % shape.size()] *= 1 + below(random, target / count + 1);
  }
  return shape;
}

// Dense strides that may be permuted, padded, flipped, broadcast or overlapping.
std::vector<std::int64_t> random_strides(const std::vector<std::int64_t>& shape, Random& random) {
  std::vector<std::size_t> order(shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  if (below(random, 2) == 0) std::shuffle(order.begin(), order.end(), random);
  std::vector<std::int64_t> strides(shape.size());
  std::int64_t step = 1;
  for (const std::size_t axis : order) {
    const std::int64_t twist = below(random, 12);
    if (twist == 0) continue;
    if (twist == 1) step *= 2;
    if (twist == 2) step += 1;
    if (twist == 3) step = (step + 1) / 2;
    strides[axis] = below(random, 6) == 0 ? -step : step;
    step *= std::max<std::int64_t>(shape[axis], 1);
  }
  return strides;
}

Tensor random_tensor(DType dtype, std::uint64_t seed) {
  Random random(seed);
  Tensor tensor{.dtype = dtype, .shape = random_shape(random)};
  if (below(random, 4) > 0) tensor.strides = random_strides(tensor.shape, random);

  std::int64_t span = 1;
  std::int64_t origin = 0;
  for (std::size_t i = 0; i < tensor.shape.size(); ++i) {
    const std::int64_t stride = tensor.strides.empty() ? span : tensor.strides[i];
    const std::int64_t reach = std::max<std::int64_t>(tensor.shape[i] - 1, 0) * std::abs(stride);
    span += reach;
    if (stride < 0) origin += reach;
  }
  const std::size_t width = size_of(dtype);
  const std::size_t lead = below(random, 5) == 0 ? random() % 64 : random() % 32 * width;
  tensor.offset = lead + origin * width;
  tensor.storage.assign(lead + span * width, std::byte{0xff});
  ElementSource source(dtype, random);
  for (std::size_t at = lead; at < tensor.storage.size(); at += width) {
    const std::uint64_t bits = source.next();
    std::memcpy(&tensor.storage[at], &bits, width);
  }
  return tensor;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  return out << name_of(tensor.dtype) << ", shape " << testing::PrintToString(tensor.shape)
             << ", strides " << testing::PrintToString(tensor.strides) << ", byte offset "
             << tensor.offset;
}

std::vector<long double> elements_of(const TensorView& tensor) {
  std::int64_t count = 1;
  for (const std::int64_t size : tensor.shape) count *= size;
  const auto width = static_cast<std::int64_t>(size_of(tensor.dtype));
  std::vector<long double> elements;
  for (std::int64_t position = 0; position < count; ++position) {
    std::int64_t offset = tensor.strides.empty() ? position : 0;
    std::int64_t rest = position;
    for (std::size_t i = tensor.strides.size(); i-- > 0;) {
      offset += rest % tensor.shape[i] * tensor.strides[i];
      rest /= tensor.shape[i];
    }
    const auto* element = static_cast<const std::byte*>(tensor.data) + offset * width;
    elements.push_back(decode(tensor.dtype, element));
  }
  return elements;
}

bool same(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

void on_every_target(const std::function<void()>& body) {
  struct RestoreTargets {
    ~RestoreTargets() { hwy::SetSupportedTargetsForTest(0); }
  } const restore;
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    body();
  }
}

void check_random_tensors(DType dtype, const std::function<void(const Tensor&)>& property) {
  const auto testable = [&] {
    const auto seed = *rc::gen::noShrink(rc::gen::resize(100, rc::gen::arbitrary<std::uint64_t>()));
    const Tensor tensor = random_tensor(dtype, seed);
    RC_LOG() << tensor << '\n';
    property(tensor);
  };
  // Only this entry point takes its seed from code and not from the environment.
  rc::detail::TestParams params;
  params.seed = static_cast<std::uint64_t>(dtype);
  params.maxSuccess = is_float(dtype) ? 400 : 100;
  on_every_target([&] {
    rc::detail::TestListenerAdapter quiet;
    const auto result =
        rc::detail::checkProperty(rc::detail::toProperty(testable), {}, params, quiet, {});
    std::ostringstream message;
    rc::detail::printResultMessage(result, message);
    EXPECT_TRUE(result.is<rc::detail::SuccessResult>()) << message.str();
  });
}

bool with_flush_to_zero([[maybe_unused]] const std::function<void()>& body) {
#if defined(__x86_64__)
  constexpr unsigned kFlushInputsAndResults = 0x8040;
  const unsigned saved = _mm_getcsr();
  _mm_setcsr(saved | kFlushInputsAndResults);
  body();
  EXPECT_EQ(_mm_getcsr() & kFlushInputsAndResults, kFlushInputsAndResults) << "the mode was lost";
  _mm_setcsr(saved);
  return true;
#else
  return false;
#endif
}

std::vector<TensorView> malformed_views(DType dtype) {
  static constexpr std::int64_t kData[4] = {};
  static constexpr std::int64_t kThree[] = {3};
  static constexpr std::int64_t kTwoStrides[] = {1, 1};
  static constexpr std::int64_t kNegative[] = {0, -1};
  static constexpr std::int64_t kTooMany[] = {std::int64_t{1} << 32, std::int64_t{1} << 32};
  static constexpr std::int64_t kFarAhead[] = {std::numeric_limits<std::int64_t>::max()};
  static constexpr std::int64_t kFarBack[] = {std::numeric_limits<std::int64_t>::min()};
  return {{nullptr, dtype, kThree},
          {nullptr, dtype},
          {kData, dtype, kThree, kTwoStrides},
          {kData, dtype, {}, kThree},
          {kData, dtype, kNegative},
          {kData, dtype, kTooMany},
          {kData, dtype, kThree, kFarAhead},
          {kData, dtype, kThree, kFarBack},
          {kData, static_cast<DType>(99), kThree}};
}

}  // namespace whynan::test
