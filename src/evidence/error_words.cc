#include "evidence/error_words.h"

#include <algorithm>
#include <cctype>
#include <string>

namespace whynan {
namespace {

constexpr std::size_t kNone = std::string_view::npos;

bool is_in_word(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

}  // namespace

bool has_word(std::string_view lowered, Names words) {
  return std::ranges::any_of(words, [&](std::string_view word) {
    for (std::size_t at = lowered.find(word); at != kNone; at = lowered.find(word, at + 1)) {
      const std::size_t end = at + word.size();
      if ((at == 0 || !is_in_word(lowered[at - 1])) &&
          (end == lowered.size() || !is_in_word(lowered[end]))) {
        return true;
      }
    }
    return false;
  });
}

bool names_non_finite_value(std::string_view lowered) {
  return has_word(lowered, {"nan", "nans", "inf", "infs", "infinity", "non-finite", "nonfinite",
                            "not finite", "floatingpointerror"});
}

bool sounds_numeric(std::string_view error) {
  std::string words;
  for (const unsigned char letter : error) {
    words += std::isalnum(letter) ? static_cast<char>(std::tolower(letter)) : ' ';
  }
  words += ' ';
  // This ending covers `isfinite`, "infinite" and "positive-definite".
  return names_non_finite_value(words) || words.find("finite ") != kNone ||
         has_word(words, {"overflow", "between 0 and 1", "constraint", "the support",
                          "probability tensor", "multinomial distribution", "diverged"});
}

}  // namespace whynan
