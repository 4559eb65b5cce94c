#include "tensor.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>

namespace whynan::bindings {
namespace {

using Code = nb::dlpack::dtype_code;

struct Element {
  Code code;
  int bits;
  DType dtype;
};

constexpr Element kElements[] = {
    {Code::Float, 32, DType::kF32}, {Code::Bfloat, 16, DType::kBF16},
    {Code::Float, 16, DType::kF16}, {Code::Float, 64, DType::kF64},
    {Code::Int, 64, DType::kI64},   {Code::Int, 32, DType::kI32},
    {Code::Int, 16, DType::kI16},   {Code::Int, 8, DType::kI8},
    {Code::UInt, 64, DType::kU64},  {Code::UInt, 32, DType::kU32},
    {Code::UInt, 16, DType::kU16},  {Code::UInt, 8, DType::kU8},
    {Code::Bool, 8, DType::kBool},
};

[[noreturn]] void reject(const std::string& message) { throw nb::type_error(message.c_str()); }

DType dtype_of(nb::dlpack::dtype found) {
  const auto code = static_cast<Code>(found.code);
  for (const Element& element : kElements) {
    if (element.code == code && element.bits == found.bits && found.lanes == 1) {
      return element.dtype;
    }
  }
  reject(fmt::format(
      "expected float64, float32, float16, bfloat16, integer or bool elements, found {}",
      code == Code::Complex
          ? fmt::format("complex{}", found.bits)
          : fmt::format("DLPack type {} ({} x {} bits)", found.code, found.lanes, found.bits)));
}

// Pinned memory is host memory, though some producers label it with the accelerator's name.
bool is_on_host(nb::dlpack::device device) {
  return device.device_type == nb::device::cpu::value ||
         device.device_type == nb::device::cuda_host::value ||
         device.device_type == nb::device::rocm_host::value;
}

TensorView view_of(const nb::dlpack::dltensor& tensor) {
  if (!is_on_host(tensor.device)) {
    reject(fmt::format("expected a tensor in host memory, found one on DLPack device type {}",
                       tensor.device.device_type));
  }
  if (tensor.ndim < 0) reject(fmt::format("the DLPack tensor has {} axes", tensor.ndim));
  const auto rank = static_cast<std::size_t>(tensor.ndim);
  const bool is_empty = std::find(tensor.shape, tensor.shape + rank, 0) != tensor.shape + rank;
  if (tensor.data == nullptr && !is_empty) reject("the tensor has a shape but no memory");
  return {.data = static_cast<const std::byte*>(tensor.data) + tensor.byte_offset,
          .dtype = dtype_of(tensor.dtype),
          .shape = {tensor.shape, rank},
          .strides = {tensor.strides, tensor.strides == nullptr ? 0 : rank}};
}

// The tensor in an unused capsule of the unversioned kind, whose payload begins with it.
const nb::dlpack::dltensor* peek(nb::handle source) {
  constexpr const char* kName = "dltensor";
  if (PyCapsule_IsValid(source.ptr(), kName) == 0) return nullptr;
  return static_cast<const nb::dlpack::dltensor*>(PyCapsule_GetPointer(source.ptr(), kName));
}

}  // namespace

TensorView view_of(const Array& array) {
  return {.data = array.data(),
          .dtype = dtype_of(array.dtype()),
          .shape = {array.shape_ptr(), array.ndim()},
          .strides = {array.stride_ptr(), array.ndim()}};
}

BorrowedTensor::BorrowedTensor(nb::handle source) {
  if (const auto* tensor = peek(source)) {
    view_ = view_of(*tensor);
  } else if (!source.is_none() && nb::try_cast(source, array_, /*convert=*/false)) {
    view_ = view_of(array_);
  } else {
    reject(
        fmt::format("expected a numeric array in host memory or an unused DLPack capsule, found {}",
                    nb::inst_name(source).c_str()));
  }
}

}  // namespace whynan::bindings
