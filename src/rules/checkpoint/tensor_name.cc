#include "rules/checkpoint/tensor_name.h"

#include <algorithm>

#include "base/text.h"
#include "rules/data/array_context.h"

namespace whynan::rules {
namespace {

constexpr std::string_view kDigits = "0123456789";

// Takes a run of digits, or else one character.
std::string_view take_token(std::string_view& text) {
  const std::string_view token =
      text.substr(0, std::max<std::size_t>(text.find_first_not_of(kDigits), 1));
  text.remove_prefix(token.size());
  return token;
}

}  // namespace

TensorName::TensorName(std::string_view name) : whole(lower_case(name)) {
  const std::size_t cut = name.find_last_of("./");
  const std::string_view last = name.substr(cut + 1);
  if (cut != std::string_view::npos) parent = name.substr(0, cut);
  leaf = lower_case(last.substr(0, last.find_first_of(":[")));
  path_words = words_of(parent);
  leaf_words = words_of(last);
}

bool TensorName::path_has(Names list) const {
  return std::ranges::any_of(path_words, [&](const auto& word) { return is_one_of(word, list); });
}

bool TensorName::leaf_has(Names list) const {
  return std::ranges::any_of(leaf_words, [&](const auto& word) { return is_one_of(word, list); });
}

bool TensorName::contains(Names texts) const {
  return std::ranges::any_of(texts, [&](auto text) { return whole.find(text) != whole.npos; });
}

bool is_naturally_before(std::string_view left, std::string_view right) {
  while (!left.empty() && !right.empty()) {
    const std::string_view one = take_token(left), other = take_token(right);
    if (one == other) continue;
    const bool are_numbers = one.find_first_of(kDigits) == 0 && other.find_first_of(kDigits) == 0;
    return are_numbers && one.size() != other.size() ? one.size() < other.size() : one < other;
  }
  return left.size() < right.size();
}

}  // namespace whynan::rules
