#include "formats/logs/phrases.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <stdexcept>

#include "base/text.h"

namespace whynan::formats {
namespace {

constexpr std::size_t kGram = sizeof(std::uint64_t);
constexpr std::size_t kStride = 4;
constexpr std::size_t kLongestGap = 400;
constexpr std::size_t kNone = std::string_view::npos;
static_assert(kGram + kStride - 1 == Phrases::kShortestAnchor);

// Setting this bit makes the two cases of a letter equal.
constexpr char kCaseBit = 0x20;

std::uint64_t gram_at(const char* bytes) {
  std::uint64_t gram = 0;
  std::memcpy(&gram, bytes, kGram);
  return gram | (0x0101010101010101U * kCaseBit);
}

bool starts_alike(std::string_view text, std::string_view start) {
  const auto folded = [](char c) { return c | kCaseBit; };
  return std::ranges::equal(text.substr(0, start.size()), start, {}, folded, folded);
}

}  // namespace

std::size_t Phrases::hash_of(std::uint64_t bytes) {
  return (bytes * 0x9E3779B97F4A7C15U) >> (64 - kHashBits);
}

Phrases::Phrases(const std::vector<std::string_view>& phrases) {
  for (const std::string_view whole : phrases) {
    Phrase& phrase = phrases_.emplace_back();
    for (std::string_view rest = whole; !rest.empty();) {
      const std::size_t open = std::min(rest.find('{'), rest.size());
      Part& part = phrase.parts.emplace_back(Part{lower_case(rest.substr(0, open))});
      if (part.text.size() > phrase.anchor.size()) phrase.anchor = part.text;
      rest.remove_prefix(open);
      if (rest.size() < 2) break;
      part.gap = rest[1] == '}' ? 'w' : rest[1];
      rest.remove_prefix(rest[1] == '}' ? 2 : 3);
    }
    if (phrase.anchor.size() < kShortestAnchor || phrase.parts.front().text.empty()) {
      throw std::invalid_argument("a phrase needs more plain text: " + std::string(whole));
    }
    // Wherever the anchor stands in a line, one of these starts at a multiple of the stride.
    const std::size_t first = (phrase.anchor.size() - kShortestAnchor) / 2;
    for (std::size_t offset = first; offset < first + kStride; ++offset) {
      grams_.push_back({gram_at(phrase.anchor.data() + offset), phrases_.size() - 1, offset});
      hashes_.set(hash_of(grams_.back().bytes));
    }
  }
  std::ranges::sort(grams_, {}, &Gram::bytes);
}

std::optional<PhraseMatch> Phrases::match_at(const Phrase& phrase, std::string_view text,
                                             std::string_view lowered, std::size_t begin) {
  PhraseMatch match{.begin = begin};
  std::size_t at = begin;
  for (std::size_t index = 0; index < phrase.parts.size(); ++index) {
    const Part& part = phrase.parts[index];
    if (!lowered.substr(at).starts_with(part.text)) return {};
    at += part.text.size();
    const std::string_view ahead = lowered.substr(at, kLongestGap);
    if (part.gap == '#') {
      const std::size_t digits = std::min(ahead.find_first_not_of(' '), ahead.size());
      std::int64_t number = 0;
      const auto [end, error] =
          std::from_chars(ahead.data() + digits, ahead.data() + ahead.size(), number);
      if (error != std::errc()) return {};
      match.numbers.push_back(number);
      at += static_cast<std::size_t>(end - ahead.data());
    } else if (part.gap != 0) {
      const std::size_t blank = std::min(ahead.find_first_of(" \t"), ahead.size());
      const bool is_last = index + 1 == phrase.parts.size();
      const std::size_t length = is_last ? blank : ahead.find(phrase.parts[index + 1].text);
      if (length == kNone || (part.gap == 'w' && length > blank)) return {};
      if (part.gap == 'w') match.word = text.substr(at, length);
      at += length;
    }
  }
  match.end = at;
  return match;
}

std::vector<PhraseMatch> Phrases::find(std::string_view text) const {
  std::vector<std::size_t> candidates;
  for (std::size_t at = 0; at + kGram <= text.size(); at += kStride) {
    const std::uint64_t bytes = gram_at(text.data() + at);
    if (!hashes_[hash_of(bytes)]) [[likely]] {
      continue;
    }
    for (const Gram& gram : std::ranges::equal_range(grams_, bytes, {}, &Gram::bytes)) {
      if (at >= gram.offset &&
          starts_alike(text.substr(at - gram.offset), phrases_[gram.phrase].anchor) &&
          std::ranges::count(candidates, gram.phrase) == 0) {
        candidates.push_back(gram.phrase);
      }
    }
  }
  std::vector<PhraseMatch> matches;
  if (candidates.empty()) return matches;
  std::ranges::sort(candidates);
  const std::string lowered = lower_case(text);
  for (const std::size_t candidate : candidates) {
    const Phrase& phrase = phrases_[candidate];
    const std::string& start = phrase.parts.front().text;
    for (std::size_t at = lowered.find(start); at != kNone; at = lowered.find(start, at + 1)) {
      auto match = match_at(phrase, text, lowered, at);
      if (!match) continue;
      match->phrase = candidate;
      matches.push_back(std::move(*match));
      break;
    }
  }
  return matches;
}

}  // namespace whynan::formats
