#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "base/text.h"

namespace whynan::rules {

// A name such as `state_dict.layer2.bn.running_var` or `block1/BatchNorm/gamma:0`, in its parts.
struct TensorName {
  explicit TensorName(std::string_view name);

  bool path_has(Names list) const;
  bool leaf_has(Names list) const;
  bool contains(Names texts) const;

  std::string whole;   // In lower case.
  std::string parent;  // As written, without the last part.
  std::string leaf;    // The last part, in lower case, without an index or `:0`.
  std::vector<std::string> path_words;
  std::vector<std::string> leaf_words;
};

// Compares runs of digits as numbers, so that `block2` comes before `block10`.
bool is_naturally_before(std::string_view left, std::string_view right);

}  // namespace whynan::rules
