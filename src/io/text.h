#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "io/sink.h"
#include "io/source.h"

namespace whynan::io {

// Text of one byte per unit is never converted, so that a repair can copy it byte for byte.
struct Encoding {
  int unit = 1;  // In bytes: 1, 2 or 4.
  bool is_big_endian = false;
  bool has_mark = false;
};

// None for binary data.
std::optional<Encoding> encoding_of(std::string_view head);
// Without the byte-order mark, and with UTF-16 and UTF-32 turned into UTF-8.
SourcePtr decoded(SourcePtr source, Encoding encoding);
std::string decode_head(std::string_view head, Encoding encoding);
// The reverse of `decoded`.
SinkPtr encoded(Sink& sink, Encoding encoding);

// For a name or a path out of a text: what is not valid UTF-8 is taken as Windows-1252.
std::string as_utf8(std::string_view text);

struct Line {
  std::string_view text;
  std::string_view ending;  // "\n", "\r\n", "\r", or empty at the end of the file.
  std::int64_t number = 0;  // From 1.
};

class LineReader {
 public:
  explicit LineReader(SourcePtr source) : source_(std::move(source)) {}
  // The views last until the next call. Throws for a line of more than 256 MiB.
  std::optional<Line> next();

 private:
  SourcePtr source_;
  std::string buffer_;
  std::size_t start_ = 0;
  std::int64_t number_ = 0;
  bool is_drained_ = false;
};

}  // namespace whynan::io
