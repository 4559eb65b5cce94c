#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "formats/array_data.h"
#include "formats/pickled_arrays.h"

namespace whynan::formats {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

struct NpyHeader {
  std::string bytes;  // All that comes before the data.
  DenseArray array;
};

// What NumPy calls the member of an .npz; none if it is no array.
std::optional<ArrayName> npz_key(std::string_view member);

// Leaves `source` at the data. Throws `io::ReadError`.
NpyHeader read_npy_header(io::Source& source, const ArrayName& name);

// Reads to the end, so that any checksum is compared, and returns the shape of the first array:
// several calls of `np.save` can write to one file. Throws `io::ReadError`.
Shape visit_npy(const Reopen& open, const ArrayName& name, ArrayVisitor& visitor);

}  // namespace whynan::formats
