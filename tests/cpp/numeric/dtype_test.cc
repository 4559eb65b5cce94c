#include "numeric/dtype.h"

#include <gtest/gtest.h>

#include <cfloat>
#include <stdexcept>

namespace whynan {
namespace {

struct Row {
  DType dtype;
  std::string_view name;
  std::size_t size;
  double largest;
  double smallest = 1;
  double epsilon = 1;
};

constexpr Row kRows[] = {
    {DType::kF64, "float64", 8, DBL_MAX, DBL_TRUE_MIN, DBL_EPSILON},
    {DType::kF32, "float32", 4, FLT_MAX, FLT_TRUE_MIN, FLT_EPSILON},
    {DType::kF16, "float16", 2, 65504, 5.9604644775390625e-08, 0.0009765625},
    {DType::kBF16, "bfloat16", 2, 3.3895313892515355e+38, 9.183549615799121e-41, 0.0078125},
    {DType::kI64, "int64", 8, 0x1p63},
    {DType::kI32, "int32", 4, 2147483647},
    {DType::kI16, "int16", 2, 32767},
    {DType::kI8, "int8", 1, 127},
    {DType::kU64, "uint64", 8, 0x1p64},
    {DType::kU32, "uint32", 4, 4294967295},
    {DType::kU16, "uint16", 2, 65535},
    {DType::kU8, "uint8", 1, 255},
    {DType::kBool, "bool", 1, 1},
};

TEST(DType, DescribesEveryType) {
  for (const Row& row : kRows) {
    SCOPED_TRACE(row.name);
    EXPECT_EQ(name_of(row.dtype), row.name);
    EXPECT_EQ(size_of(row.dtype), row.size);
    EXPECT_EQ(is_float(row.dtype), row.name.find("float") != std::string_view::npos);
    EXPECT_EQ(is_half(row.dtype), row.name.ends_with("float16"));
    EXPECT_EQ(largest_finite(row.dtype), row.largest);
    EXPECT_EQ(smallest_positive(row.dtype), row.smallest);
    EXPECT_EQ(epsilon_of(row.dtype), row.epsilon);
  }
}

TEST(DType, RejectsAnUnknownType) {
  EXPECT_THROW(size_of(static_cast<DType>(13)), std::invalid_argument);
  EXPECT_THROW(name_of(static_cast<DType>(-1)), std::invalid_argument);
}

}  // namespace
}  // namespace whynan
