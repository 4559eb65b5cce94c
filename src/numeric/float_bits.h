#pragma once

#include <bit>
#include <cstdint>
#include <limits>

namespace whynan {

// A float format seen as a signed integer. With the sign cleared, the integers sort as the
// magnitudes do, with infinity and then the NaNs on top. Comparing them needs no hardware support
// for the format, and flush-to-zero cannot change the result.
template <class Signed, int kFractionBits>
struct FloatBits {
  using Bits = Signed;

  static constexpr Bits kMagnitudeMask = std::numeric_limits<Bits>::max();
  static constexpr Bits kSmallestNormal = Bits{1} << kFractionBits;
  static constexpr Bits kInfinity = kMagnitudeMask - (kSmallestNormal - 1);

  // Exact. `magnitude` has its sign bit clear.
  static double decode(Bits magnitude) {
    if (magnitude > kInfinity) return std::numeric_limits<double>::quiet_NaN();
    if (magnitude == kInfinity) return std::numeric_limits<double>::infinity();
    if constexpr (sizeof(Bits) == sizeof(double)) {
      return std::bit_cast<double>(magnitude);
    } else {
      constexpr std::int64_t kRebias = 1023 - (kInfinity >> kFractionBits) / 2;
      constexpr auto kSubnormalStep = std::bit_cast<double>((kRebias + 1 - kFractionBits) << 52);
      if (magnitude < kSmallestNormal) return magnitude * kSubnormalStep;
      return std::bit_cast<double>((std::int64_t{magnitude} << (52 - kFractionBits)) +
                                   (kRebias << 52));
    }
  }
};

using F64Bits = FloatBits<std::int64_t, 52>;
using F32Bits = FloatBits<std::int32_t, 23>;
using F16Bits = FloatBits<std::int16_t, 10>;
using BF16Bits = FloatBits<std::int16_t, 7>;

}  // namespace whynan
