#include "cli/suggestion.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

namespace whynan::cli {

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), std::size_t{0});
  std::vector<std::size_t> above = row;
  std::vector<std::size_t> two_above = row;
  for (std::size_t i = 0; i < from.size(); ++i) {
    two_above = std::exchange(above, row);
    row[0] = i + 1;
    for (std::size_t j = 0; j < to.size(); ++j) {
      row[j + 1] = std::min({above[j] + (from[i] == to[j] ? 0 : 1), above[j + 1] + 1, row[j] + 1});
      if (i > 0 && j > 0 && from[i] == to[j - 1] && from[i - 1] == to[j]) {
        row[j + 1] = std::min(row[j + 1], two_above[j - 1] + 1);
      }
    }
  }
  return row.back();
}

std::string likely_meaning(std::string_view word, std::span<const std::string> known) {
  constexpr std::size_t kShortestPrefix = 4;
  std::string best;
  std::size_t least = std::max<std::size_t>(1, word.size() / 4) + 1;
  for (const std::string& each : known) {
    const bool is_prefix = word.size() >= kShortestPrefix && each.starts_with(word);
    if (const std::size_t distance = is_prefix ? 1 : edit_distance(word, each); distance < least) {
      least = distance;
      best = each;
    }
  }
  return best;
}

}  // namespace whynan::cli
