#include "formats/annotations/plain_numbers.h"

#include <array>
#include <cstdint>

namespace whynan::formats::annotations {
namespace {

enum State : std::uint8_t { kRefused, kBefore, kMinus, kZero, kWhole, kPoint, kFraction, kAfter };

constexpr State state_after(State state, char c) {
  const bool is_digit = c >= '0' && c <= '9';
  const bool is_space = c == ' ' || c == '\n' || c == '\r' || c == '\t';
  if (state == kBefore && is_space) return kBefore;
  if (state == kBefore && c == '-') return kMinus;
  if (state == kBefore || state == kMinus) return c == '0' ? kZero : is_digit ? kWhole : kRefused;
  if (is_digit && state == kWhole) return kWhole;
  if (is_digit && (state == kPoint || state == kFraction)) return kFraction;
  if (c == '.' && (state == kZero || state == kWhole)) return kPoint;
  if (state == kRefused || state == kPoint) return kRefused;
  return c == ',' ? kBefore : is_space ? kAfter : kRefused;
}

// A state is the position of its 6 bits in a character's word, so a step is one shift.
constexpr unsigned kBits = 6;
constexpr auto kSteps = [] {
  std::array<std::uint64_t, 256> steps{};
  for (unsigned c = 0; c < steps.size(); ++c) {
    for (unsigned state = kRefused; state <= kAfter; ++state) {
      const std::uint64_t next = state_after(static_cast<State>(state), static_cast<char>(c));
      steps[c] |= next * kBits << (state * kBits);
    }
  }
  return steps;
}();

}  // namespace

std::size_t count_plain_numbers(std::string_view text) {
  const std::size_t end = text.find(']');
  if (end == std::string_view::npos || !text.starts_with('[')) return 0;
  std::uint64_t state = std::uint64_t{kBefore} * kBits;
  std::size_t commas = 0;
  for (const char c : text.substr(1, end - 1)) {
    state = kSteps[static_cast<unsigned char>(c)] >> (state & 63);
    commas += c == ',' ? 1 : 0;
  }
  const auto last = static_cast<State>((state & 63) / kBits);
  return state_after(last, ',') == kBefore ? commas + 1 : 0;
}

}  // namespace whynan::formats::annotations
