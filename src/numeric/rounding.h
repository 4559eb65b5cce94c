#pragma once

#include <span>

#include "whynan/stats.h"

// IEEE rounding to the 16-bit types: to the nearest even, with subnormals, and to infinity beyond
// the range. `dtype` is float16 or bfloat16 throughout.
namespace whynan {

// `rounded` has room for all of `values`, and may be the same memory.
void round_to(DType dtype, std::span<const float> values, float* rounded);
double round_to(DType dtype, double value);

// The gap between neighbouring values of `dtype` at this magnitude.
double step_at(DType dtype, double magnitude);

// The largest difference of two runs of one length. Equal infinities agree, and so do two NaNs.
// Any other pair with a NaN is infinitely far apart.
double largest_gap(std::span<const float> left, std::span<const float> right);

}  // namespace whynan
