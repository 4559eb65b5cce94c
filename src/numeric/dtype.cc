#include "numeric/dtype.h"

#include <array>
#include <cstdint>
#include <limits>
#include <stdexcept>
#include <string>

namespace whynan {
namespace {

struct Traits {
  std::string_view name;
  std::size_t size;
  double largest;
  double smallest = 1;
  double epsilon = 1;
};

template <class T>
constexpr Traits native(std::string_view name) {
  using Limits = std::numeric_limits<T>;
  if (Limits::is_integer) return {name, sizeof(T), static_cast<double>(Limits::max())};
  return {name, sizeof(T), static_cast<double>(Limits::max()),
          static_cast<double>(Limits::denorm_min()), static_cast<double>(Limits::epsilon())};
}

// In the order of `DType`.
constexpr std::array kTraits = {
    native<double>("float64"),
    native<float>("float32"),
    Traits{"float16", 2, 0x1.ffcp15, 0x1p-24, 0x1p-10},
    Traits{"bfloat16", 2, 0x1.fep127, 0x1p-133, 0x1p-7},
    native<std::int64_t>("int64"),
    native<std::int32_t>("int32"),
    native<std::int16_t>("int16"),
    native<std::int8_t>("int8"),
    native<std::uint64_t>("uint64"),
    native<std::uint32_t>("uint32"),
    native<std::uint16_t>("uint16"),
    native<std::uint8_t>("uint8"),
    Traits{"bool", 1, 1},
};
static_assert(kTraits.size() == static_cast<std::size_t>(DType::kBool) + 1);

[[noreturn]] void reject(DType dtype) {
  throw std::invalid_argument("unknown dtype " + std::to_string(static_cast<int>(dtype)));
}

const Traits& traits_of(DType dtype) {
  const auto index = static_cast<std::size_t>(dtype);
  if (index >= kTraits.size()) reject(dtype);
  return kTraits[index];
}

}  // namespace

std::string_view name_of(DType dtype) { return traits_of(dtype).name; }
std::size_t size_of(DType dtype) { return traits_of(dtype).size; }
bool is_float(DType dtype) {
  return dtype == DType::kF64 || dtype == DType::kF32 || is_half(dtype);
}
bool is_half(DType dtype) { return dtype == DType::kF16 || dtype == DType::kBF16; }

double largest_finite(DType dtype) { return traits_of(dtype).largest; }
double smallest_positive(DType dtype) { return traits_of(dtype).smallest; }
double epsilon_of(DType dtype) { return traits_of(dtype).epsilon; }

}  // namespace whynan
