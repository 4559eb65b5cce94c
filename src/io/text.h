#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "io/sink.h"
#include "io/source.h"

namespace whynan::io {

// What a file's byte-order mark says; nothing is guessed. Text without a mark is never converted:
// a repair copies it byte for byte, and a report escapes the bytes that are not UTF-8.
enum class Encoding { kBytes, kMarkedUtf8, kUtf32Le, kUtf32Be, kUtf16Le, kUtf16Be };

// None for binary data.
std::optional<Encoding> encoding_of(std::string_view head);
// Without the byte-order mark, and with UTF-16 and UTF-32 turned into UTF-8.
SourcePtr decoded(SourcePtr source, Encoding encoding);
std::string decode_head(std::string_view head, Encoding encoding);
// The reverse of `decoded`.
SinkPtr encoded(Sink& sink, Encoding encoding);

// As UTF-8, for a format that states its code page. Throws for one that the system lacks.
std::string from_code_page(std::string_view text, const std::string& code_page);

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
