#include "numeric/sentinel.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace whynan {

bool is_sentinel(double value) {
  constexpr double kFloatMax = std::numeric_limits<float>::max();
  constexpr double kDoubleMax = std::numeric_limits<double>::max();
  constexpr std::array kKnown{-999.0,     -999.9,       -999.25,       -9999.0,      9999.0,
                              -99999.0,   99999.0,      -999999.0,     999999.0,     -32768.0,
                              -32767.0,   2147483647.0, -2147483648.0, 4294967295.0, 1e20,
                              9.96921e36, kFloatMax,    -kFloatMax,    kDoubleMax,   -kDoubleMax};
  // A code keeps only some of its digits in float32, or in text.
  return std::ranges::any_of(
      kKnown, [&](double known) { return std::abs(value - known) <= 1e-6 * std::abs(known); });
}

}  // namespace whynan
