#include "io/text.h"

#include <algorithm>
#include <utility>

#include "io/read_error.h"

namespace whynan::io {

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
