#include "io/text.h"

#include <fast_float/fast_float.h>

#include <algorithm>
#include <utility>

#include "io/read_error.h"

namespace whynan::io {

std::string_view trimmed(std::string_view text) {
  const auto is_space = [](char letter) {
    return letter == ' ' || (letter >= '\t' && letter <= '\r');
  };
  while (!text.empty() && is_space(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_space(text.back())) text.remove_suffix(1);
  return text;
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return lower;
}

std::optional<double> parse_number(std::string_view text) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  double number = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = fast_float::from_chars(std::to_address(text.begin()), end, number);
  // Out of range is an infinity or a zero, as it is to Python.
  if (stop != end || error == std::errc::invalid_argument) return {};
  return number;
}

std::optional<Line> LineReader::next() {
  constexpr std::size_t kPiece = std::size_t{64} << 10;
  constexpr std::size_t kLongest = std::size_t{256} << 20;
  std::size_t searched = 0;
  while (true) {
    const std::string_view rest = std::string_view(buffer_).substr(start_);
    const std::string_view fresh = rest.substr(searched);
    const auto length =
        searched + static_cast<std::size_t>(
                       std::ranges::find_if(fresh, [](char c) { return c == '\n' || c == '\r'; }) -
                       fresh.begin());
    // A carriage return at the very end may yet be followed by a line feed.
    if (length + 1 < rest.size() || is_drained_) {
      if (rest.empty()) return {};
      const std::string_view ending = rest.substr(length, rest.substr(length, 2) == "\r\n" ? 2 : 1);
      start_ += length + ending.size();
      return Line{rest.substr(0, length), ending, ++number_};
    }
    if (length > kLongest) {
      throw ReadError(ReadError::Kind::kUnchecked, "a line is longer than 256 MiB", number_ + 1);
    }
    searched = length;
    buffer_.erase(0, std::exchange(start_, 0));
    const std::size_t have = buffer_.size();
    buffer_.resize(have + kPiece);
    buffer_.resize(have + source_->read(std::span(buffer_).subspan(have)));
    is_drained_ = buffer_.size() == have;
  }
}

}  // namespace whynan::io
