#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "formats/array_data.h"
#include "formats/pickle.h"

namespace whynan::formats {

// Bytes within a pickle.
struct PickledBytes {
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  bool is_text = false;        // Protocol 2 has no bytes, and writes each as a character.
  bool is_torch_file = false;  // A plain pickle holds each torch storage as a legacy file.

  auto operator<=>(const PickledBytes&) const = default;
};

// The arrays and tensors of a pickle, by where their values are.
struct PickledViews {
  std::map<PickledBytes, std::vector<StoredView>> inside{};
  std::map<std::string, std::vector<StoredView>> by_storage_key{};
};

// Looks through dicts, lists, tuples and objects, each once. Python's own numbers go to `visitor`
// at once: a list of them as an array, and so too those under one key in a list of samples.
// Several roots are taken as a list. Throws `io::ReadError`.
PickledViews find_views(const std::vector<PickleValue>& roots, const ArrayName& name,
                        ArrayVisitor& visitor);

}  // namespace whynan::formats
