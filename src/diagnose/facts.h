#pragma once

#include <algorithm>
#include <string_view>
#include <variant>

#include "finding/finding.h"

namespace whynan::diagnose {

// Null if the finding has no fact of that name and type.
template <class Type>
const Type* fact_of(const Finding& finding, std::string_view name) {
  const auto found =
      std::ranges::find_if(finding.facts, [&](const auto& fact) { return fact.first == name; });
  return found == finding.facts.end() ? nullptr : std::get_if<Type>(&found->second);
}

}  // namespace whynan::diagnose
