#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "whynan/stats.h"

// How Python's arrays reach the core: as DLPack or buffers, and never copied.
namespace whynan::bindings {

namespace nb = nanobind;

// Converting a DLPack capsule to an `Array` uses the capsule up.
using Array = nb::ndarray<nb::ro, nb::device::cpu>;

// Valid while `array` lives. Raises TypeError for elements that have no `DType`.
TensorView view_of(const Array& array);

// A view of whatever converts to an `Array`, except that a DLPack capsule is read in place: that is
// faster, and the capsule can be used again. `source` must outlive this.
class BorrowedTensor {
 public:
  // Raises TypeError unless `source` is a tensor of a known `DType` in host memory.
  explicit BorrowedTensor(nb::handle source);

  const TensorView& view() const { return view_; }

 private:
  Array array_;
  TensorView view_;
};

}  // namespace whynan::bindings
