#include "formats/annotations/json_pieces.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "formats/annotations/file.h"
#include "io/read_error.h"

namespace whynan::formats::annotations {
namespace {

using Kind = io::ReadError::Kind;

bool is_space(char c) { return c == ' ' || c == '\n' || c == '\r' || c == '\t'; }
bool opens(char c) { return c == '{' || c == '['; }
bool closes(char c) { return c == '}' || c == ']'; }
bool ends_line(char previous, char c) { return c == '\r' || (c == '\n' && previous != '\r'); }
bool is_plain(char c) { return c >= ' ' && c != '"' && !opens(c) && !closes(c); }
bool is_plain_in_string(char c) {
  return static_cast<unsigned char>(c) >= ' ' && c != '"' && c != '\\';
}

}  // namespace

std::int64_t JsonPiece::line_at(std::size_t offset_in_text) const {
  if (is_one_line) return line;
  std::int64_t result = line;
  char previous = 0;
  for (const char c : std::string_view(text).substr(0, offset_in_text)) {
    if (ends_line(previous, c)) ++result;
    previous = c;
  }
  return result;
}

JsonPieces::JsonPieces(io::SourcePtr source, std::size_t largest)
    : source_(std::move(source)), largest_(largest) {}

const JsonPiece* JsonPieces::next() {
  if (state_ == State::kAfterElement) {
    if (accept(',')) return take_piece(true);
    expect(']', "`,` or `]`");
    state_ = State::kAfterMember;
  }
  while (state_ != State::kDone) {
    if (state_ == State::kStart) expect('{', "`{`");
    if (accept('}')) {
      state_ = State::kDone;
      skip_space();
      if (has_more()) fail("more text follows the closing brace");
      break;
    }
    if (state_ == State::kAfterMember) expect(',', "`,` or `}`");
    expect('"', "a key in double quotes");
    piece_.key.clear();
    take_string(piece_.key);
    piece_.key.pop_back();
    expect(':', "`:`");
    state_ = State::kAfterMember;
    if (!accept('[')) return take_piece(false);
    if (accept(']')) continue;
    state_ = State::kAfterElement;
    return take_piece(true);
  }
  return nullptr;
}

bool JsonPieces::has_more() {
  if (position_ < buffer_.size()) return true;
  passed_ += buffer_.size();
  position_ = 0;
  buffer_.resize(std::size_t{1} << 16);
  buffer_.resize(source_->read(buffer_));
  return !buffer_.empty();
}

char JsonPieces::peek() {
  if (has_more()) return buffer_[position_];
  const std::string inside = piece_.key.empty() ? "" : ", in or after " + cited(piece_.key);
  throw io::ReadError(Kind::kTruncated,
                      fmt::format("the JSON breaks off after {} bytes{}", passed_, inside), line_);
}

char JsonPieces::take() {
  const char c = peek();
  ++position_;
  if (ends_line(previous_, c)) ++line_;
  return previous_ = c;
}

void JsonPieces::skip_space() {
  while (has_more() && is_space(peek())) take();
}

bool JsonPieces::accept(char wanted) {
  skip_space();
  if (peek() != wanted) return false;
  take();
  return true;
}

void JsonPieces::expect(char wanted, std::string_view what) {
  if (accept(wanted)) return;
  const char found = peek();
  fail(found > ' ' ? fmt::format("expected {}, and found `{}`", what, found)
                   : fmt::format("expected {}", what));
}

void JsonPieces::fail(const std::string& why) const {
  throw io::ReadError(Kind::kCorrupt,
                      fmt::format("invalid JSON at byte {}: {}", passed_ + position_, why), line_);
}

// From after the opening quote, and with the closing one.
void JsonPieces::take_string(std::string& text) {
  while (true) {
    const std::size_t start = position_;
    while (position_ < buffer_.size() && is_plain_in_string(buffer_[position_])) ++position_;
    text.append(buffer_, start, position_ - start);
    if (static_cast<unsigned char>(peek()) < ' ') {
      fail("a string is not closed, or holds a control character");
    }
    text += take();
    if (text.back() == '"') return;
    if (text.back() == '\\') {
      if (std::string_view(R"("\/bfnrtu)").find(peek()) == std::string_view::npos) {
        fail("a backslash in a string must be doubled");
      }
      text += take();
    }
    check_size(text);
  }
}

void JsonPieces::take_nested(std::string& text) {
  std::int64_t depth = 0;
  while (true) {
    const char c = take();
    text += c;
    if (c == '"') take_string(text);
    if (opens(c)) ++depth;
    if (closes(c) && --depth == 0) return;

    // Most of a file is the digits of polygons, so they go in runs.
    const std::size_t start = position_;
    position_ += std::strcspn(buffer_.c_str() + position_, "\"{}[]\r\n");
    if (position_ > start) previous_ = buffer_[position_ - 1];
    text.append(buffer_, start, position_ - start);
    check_size(text);
  }
}

void JsonPieces::check_size(const std::string& text) const {
  if (text.size() <= largest_) return;
  throw io::ReadError(Kind::kUnchecked,
                      fmt::format("one JSON value is larger than {} MiB", largest_ >> 20),
                      piece_.line);
}

const JsonPiece* JsonPieces::take_piece(bool is_element) {
  skip_space();
  piece_.is_element = is_element;
  piece_.line = line_;
  piece_.span.begin = passed_ + position_;
  std::string& text = piece_.text;
  text.clear();
  if (opens(peek())) {
    take_nested(text);
  } else if (peek() == '"') {
    text += take();
    take_string(text);
  } else {
    while (is_plain(peek()) && peek() != ' ' && peek() != ',') {
      text += take();
      check_size(text);
    }
    if (text.empty()) fail("expected a value");
  }
  piece_.span.end = passed_ + position_;
  piece_.is_one_line = line_ == piece_.line;
  piece_end_line_ = line_;
  return &piece_;
}

}  // namespace whynan::formats::annotations
