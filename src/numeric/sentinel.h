#pragma once

namespace whynan {

// Whether `value` is widely used to mean "missing": -9999, NetCDF's 9.97e36, the ends of int16,
// int32, float32 and float64. Many are ordinary values too, so compare it with the rest of the
// data.
bool is_sentinel(double value);

}  // namespace whynan
