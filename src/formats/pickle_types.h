#pragma once

#include <optional>
#include <string_view>

#include "formats/array_data.h"
#include "formats/pickle.h"

// How NumPy and PyTorch write their types into a pickle. Throws `io::ReadError`.
namespace whynan::formats {

// Whether `node` calls the function or class of this name, in any module of `package`.
bool is_call_of(const PickleNode& node, std::string_view package, std::string_view name);

Shape pickled_shape(const PickleValue& value);
ElementType pickled_numpy_type(const PickleValue& dtype);
// From the global of a storage class or a dtype: "torch.FloatStorage", "torch.uint16".
ElementType pickled_torch_type(const PickleValue& global);

// The node that holds the data of a `bytes` or `bytearray`; a text node under protocol 2.
const PickleNode* pickled_bytes(const PickleValue& value);

// A Python number or a real NumPy scalar, as an integer or a float; otherwise nothing.
PickleValue pickled_number(const PickleValue& value);

}  // namespace whynan::formats
