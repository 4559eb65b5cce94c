#include "numeric/element.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "numeric/float_bits.h"

namespace whynan {
namespace {

// Calls `act` with a value of the type that stands for `dtype`.
template <typename Act>
auto with_type(DType dtype, Act act) {
  switch (dtype) {
    case DType::kF64:
      return act(double{});
    case DType::kF32:
      return act(float{});
    case DType::kF16:
      return act(F16Bits{});
    case DType::kBF16:
      return act(BF16Bits{});
    case DType::kI64:
      return act(std::int64_t{});
    case DType::kI32:
      return act(std::int32_t{});
    case DType::kI16:
      return act(std::int16_t{});
    case DType::kI8:
      return act(std::int8_t{});
    case DType::kU64:
      return act(std::uint64_t{});
    case DType::kU32:
      return act(std::uint32_t{});
    case DType::kU16:
      return act(std::uint16_t{});
    case DType::kU8:
    case DType::kBool:
      break;
  }
  return act(std::uint8_t{});
}

// The bits of a magnitude sort as it does, so they can be found from the top down.
template <typename Format>
std::uint16_t nearest_half(double value) {
  const auto decode = [](int bits) { return Format::decode(static_cast<std::int16_t>(bits)); };
  const double size = std::abs(value);
  int bits = 0;
  for (int bit = 1 << 14; bit > 0; bit >>= 1) {
    if (decode(bits | bit) <= size) bits |= bit;
  }
  if (decode(bits + 1) - size < size - decode(bits)) ++bits;
  return static_cast<std::uint16_t>(value < 0 ? bits | 0x8000 : bits);
}

template <typename T>
auto nearest(double value) {
  if constexpr (std::is_class_v<T>) {
    return nearest_half<T>(value);
  } else {
    using Limits = std::numeric_limits<T>;
    if (value >= static_cast<double>(Limits::max())) return Limits::max();
    if (value <= static_cast<double>(Limits::lowest())) return Limits::lowest();
    return static_cast<T>(std::is_integral_v<T> ? std::round(value) : value);
  }
}

}  // namespace

double load_element(const char* bytes, DType dtype) {
  return with_type(dtype, [bytes]<typename T>(T) {
    std::conditional_t<std::is_class_v<T>, std::int16_t, T> stored{};
    std::memcpy(&stored, bytes, sizeof stored);
    if constexpr (std::is_class_v<T>) {
      const double size = T::decode(static_cast<std::int16_t>(stored & T::kMagnitudeMask));
      return stored < 0 ? -size : size;
    } else {
      return static_cast<double>(stored);
    }
  });
}

void store_element(double value, DType dtype, char* bytes) {
  with_type(dtype, [=]<typename T>(T) {
    const auto stored = nearest<T>(value);
    std::memcpy(bytes, &stored, sizeof stored);
  });
}

}  // namespace whynan
