#pragma once

#include <cstddef>
#include <string_view>

#include "whynan/stats.h"

namespace whynan {

// As NumPy and PyTorch spell it: "float16", "bfloat16", "int64", "bool".
std::string_view name_of(DType dtype);
std::size_t size_of(DType dtype);
bool is_float(DType dtype);
// float16 or bfloat16.
bool is_half(DType dtype);

double largest_finite(DType dtype);
// Subnormals included; 1 for integers.
double smallest_positive(DType dtype);
// The gap between 1 and the next value; 1 for integers.
double epsilon_of(DType dtype);

}  // namespace whynan
