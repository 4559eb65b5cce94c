#pragma once

#include <cstdint>
#include <limits>
#include <span>

namespace whynan {

enum class DType { kF64, kF32, kF16, kBF16, kI64, kI32, kI16, kI8, kU64, kU32, kU16, kU8, kBool };

// Borrowed memory on the host, in native byte order. An empty `shape` is a scalar.
struct TensorView {
  const void* data = nullptr;
  DType dtype = DType::kF32;
  std::span<const std::int64_t> shape{};
  // In elements; may be negative or 0. Empty means row-major and contiguous.
  std::span<const std::int64_t> strides{};
};

struct Stats {
  static constexpr double kNone = std::numeric_limits<double>::quiet_NaN();

  std::int64_t count = 0;
  std::int64_t nan = 0;
  std::int64_t pos_inf = 0;
  std::int64_t neg_inf = 0;
  std::int64_t zeros = 0;
  // These four cover the finite elements, and are NaN when there is none to cover.
  double min = kNone;
  double max = kNone;
  double min_nonzero_abs = kNone;
  double mean = kNone;
  // Row-major position of the first NaN or infinity, or -1.
  std::int64_t first_bad = -1;
};

// Summarises `tensor` in one pass. Throws std::invalid_argument on a malformed view.
Stats stats(const TensorView& tensor);

}  // namespace whynan
