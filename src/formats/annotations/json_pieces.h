#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "formats/annotations/splice.h"
#include "io/source.h"

namespace whynan::formats::annotations {

// A member of the outermost object or, if the member is an array, one of its elements.
struct JsonPiece {
  std::string key;
  bool is_element = false;
  std::string text;
  Span span;
  std::int64_t line = 1;
  bool is_one_line = false;  // Known to be.

  std::int64_t line_at(std::size_t offset_in_text) const;
};

// Cuts a JSON object into pieces as it streams by, because simdjson holds all that it parses. It
// checks what lies between the pieces, and their strings; `JsonParser` checks the rest.
class JsonPieces {
 public:
  explicit JsonPieces(io::SourcePtr source, std::size_t largest = std::size_t{1} << 28);

  // Null at the end. The piece lasts until the next call. Throws `io::ReadError`.
  const JsonPiece* next();
  // Whether a line has ended before the last piece did.
  bool has_lines() const { return piece_end_line_ > 1; }

 private:
  enum class State { kStart, kAfterMember, kAfterElement, kDone };

  bool has_more();
  char peek();
  char take();
  void skip_space();
  bool accept(char wanted);
  void expect(char wanted, std::string_view what);
  [[noreturn]] void fail(const std::string& why) const;

  void take_string(std::string& text);
  void take_nested(std::string& text);
  void check_size(const std::string& text) const;
  const JsonPiece* take_piece(bool is_element);

  io::SourcePtr source_;
  std::size_t largest_;
  std::string buffer_;
  std::size_t position_ = 0;  // In the buffer.
  std::size_t passed_ = 0;    // The bytes before the buffer.
  std::int64_t line_ = 1;
  std::int64_t piece_end_line_ = 1;
  char previous_ = 0;
  State state_ = State::kStart;
  JsonPiece piece_;
};

}  // namespace whynan::formats::annotations
