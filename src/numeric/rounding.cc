#include "numeric/rounding.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <stdexcept>

#include "numeric/dtype.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "numeric/rounding.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace whynan::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Adding 2^13 times a number's own power of two pushes its last 13 bits out, and the hardware
// rounds them. Subnormals all have the step of the smallest normal number.
template <class D>
hn::Vec<D> to_float16(D d, hn::Vec<D> value) {
  const hn::RebindToSigned<D> di;
  const auto magnitude = hn::Abs(value);
  const auto exponent = hn::And(hn::BitCast(di, value), hn::Set(di, 0x7F800000));
  const auto bounded =
      hn::Min(hn::Max(exponent, hn::Set(di, (127 - 14) << 23)), hn::Set(di, (127 + 16) << 23));
  const auto shift = hn::BitCast(d, hn::Add(bounded, hn::Set(di, 13 << 23)));
  const auto rounded = hn::Sub(hn::Add(magnitude, shift), shift);
  const auto overflows = hn::Gt(rounded, hn::Set(d, 65504.0F));
  return hn::CopySign(hn::IfThenElse(overflows, hn::Set(d, kInfinity), rounded), value);
}

template <class D>
hn::Vec<D> to_bfloat16(D d, hn::Vec<D> value) {
  const hn::RebindToUnsigned<D> du;
  const auto bits = hn::BitCast(du, value);
  const auto is_odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(du, 1U));
  const auto raised = hn::Add(bits, hn::Add(is_odd, hn::Set(du, 0x7FFFU)));
  const auto rounded = hn::BitCast(d, hn::And(raised, hn::Set(du, 0xFFFF0000U)));
  return hn::IfThenElse(hn::IsNaN(value), value, rounded);
}

template <class D>
std::size_t round_from(D d, std::size_t index, bool is_float16, std::span<const float> values,
                       float* rounded) {
  for (; index + hn::Lanes(d) <= values.size(); index += hn::Lanes(d)) {
    const auto value = hn::LoadU(d, values.data() + index);
    hn::StoreU(is_float16 ? to_float16(d, value) : to_bfloat16(d, value), d, rounded + index);
  }
  return index;
}

template <class D>
float gap_from(D d, std::size_t& index, std::span<const float> left, const float* right) {
  auto largest = hn::Zero(d);
  for (; index + hn::Lanes(d) <= left.size(); index += hn::Lanes(d)) {
    const auto a = hn::LoadU(d, left.data() + index);
    const auto b = hn::LoadU(d, right + index);
    const auto agree = hn::Or(hn::Eq(a, b), hn::And(hn::IsNaN(a), hn::IsNaN(b)));
    const auto gap = hn::IfThenZeroElse(agree, hn::Abs(hn::Sub(a, b)));
    largest = hn::Max(largest, hn::IfThenElse(hn::IsNaN(gap), hn::Set(d, kInfinity), gap));
  }
  return hn::GetLane(hn::MaxOfLanes(d, largest));
}

void round_run(bool is_float16, std::span<const float> values, float* rounded) {
  const std::size_t rest = round_from(hn::ScalableTag<float>(), 0, is_float16, values, rounded);
  round_from(hn::CappedTag<float, 1>(), rest, is_float16, values, rounded);
}

float gap_of_runs(std::span<const float> left, const float* right) {
  std::size_t index = 0;
  const float bulk = gap_from(hn::ScalableTag<float>(), index, left, right);
  return std::max(bulk, gap_from(hn::CappedTag<float, 1>(), index, left, right));
}

}  // namespace
}  // namespace whynan::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace whynan {

HWY_EXPORT(round_run);
HWY_EXPORT(gap_of_runs);

void round_to(DType dtype, std::span<const float> values, float* rounded) {
  if (!is_half(dtype)) throw std::invalid_argument("can round to float16 or bfloat16 only");
  HWY_DYNAMIC_DISPATCH(round_run)(dtype == DType::kF16, values, rounded);
}

double round_to(DType dtype, double value) {
  if (std::abs(value) > std::numeric_limits<float>::max()) {
    return std::copysign(std::numeric_limits<double>::infinity(), value);
  }
  auto single = static_cast<float>(value);
  round_to(dtype, {&single, 1}, &single);
  return single;
}

double step_at(DType dtype, double magnitude) {
  const double step = magnitude > 0 ? std::ldexp(epsilon_of(dtype), std::ilogb(magnitude)) : 0;
  return std::max(step, smallest_positive(dtype));
}

double largest_gap(std::span<const float> left, std::span<const float> right) {
  if (left.size() != right.size()) throw std::invalid_argument("the runs differ in length");
  return HWY_DYNAMIC_DISPATCH(gap_of_runs)(left, right.data());
}

}  // namespace whynan
#endif
