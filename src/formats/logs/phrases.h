#pragma once

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace whynan::formats {

struct PhraseMatch {
  std::size_t phrase = 0;  // Its place in the list.
  std::size_t begin = 0;
  std::size_t end = 0;
  std::string_view word{};
  std::vector<std::int64_t> numbers{};
};

// Looks for many phrases at once, in any case. In a phrase, `{}` stands for a word, `{#}` for an
// integer and `{*}` for any short text. It starts with plain text, and has a stretch of at least
// `kShortestAnchor` plain bytes: a line without such a stretch costs one look-up per four bytes.
class Phrases {
 public:
  static constexpr std::size_t kShortestAnchor = 11;

  // Throws `std::invalid_argument` for a phrase that breaks these rules.
  explicit Phrases(const std::vector<std::string_view>& phrases);

  // The first match of each phrase, in the order of the list.
  std::vector<PhraseMatch> find(std::string_view text) const;

 private:
  static constexpr int kHashBits = 17;

  struct Part {
    std::string text;  // In lower case.
    char gap = 0;      // What follows it: 'w', '#', '*' or nothing.
  };
  struct Phrase {
    std::vector<Part> parts;
    std::string anchor;
  };
  // Eight bytes of a phrase's anchor.
  struct Gram {
    std::uint64_t bytes = 0;
    std::size_t phrase = 0;
    std::size_t offset = 0;
  };

  static std::size_t hash_of(std::uint64_t bytes);
  static std::optional<PhraseMatch> match_at(const Phrase& phrase, std::string_view text,
                                             std::string_view lowered, std::size_t begin);

  std::vector<Phrase> phrases_;
  std::vector<Gram> grams_;  // Sorted by `bytes`.
  std::bitset<std::size_t{1} << kHashBits> hashes_;
};

}  // namespace whynan::formats
