#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

namespace whynan::cli {

// Letters added, dropped or replaced; two neighbours that changed places count once.
std::size_t edit_distance(std::string_view from, std::string_view to);

// The one of `known` that `word` is most likely a slip for. Empty if none is near.
std::string likely_meaning(std::string_view word, std::span<const std::string> known);

}  // namespace whynan::cli
