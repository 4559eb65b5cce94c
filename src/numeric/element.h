#pragma once

#include "whynan/stats.h"

namespace whynan {

// One element in native byte order, at any alignment. Integers beyond 2^53 are rounded.
double load_element(const char* bytes, DType dtype);
// Stores the nearest value that `dtype` has. `value` is finite.
void store_element(double value, DType dtype, char* bytes);

}  // namespace whynan
