#include "formats/logs/quoted_line.h"

#include <algorithm>
#include <limits>

namespace whynan::formats {

Source quote_line(const LogLine& line, std::size_t begin, std::size_t end) {
  constexpr std::size_t kMargin = 150;
  const std::string_view text = line.text;
  const auto whole_character = [&](std::size_t at) {
    while (at < text.size() && (static_cast<unsigned char>(text[at]) & 0xC0U) == 0x80) ++at;
    return std::min(at, text.size());
  };
  end = std::min(end, begin + 2 * kMargin);
  const std::size_t first = begin > kMargin ? std::min(whole_character(begin - kMargin), begin) : 0;
  const std::size_t last = whole_character(end + kMargin);
  const std::int64_t number = std::min<std::int64_t>(line.number, std::numeric_limits<int>::max());
  return {.line = static_cast<int>(number),
          .text = std::string(text.substr(first, last - first)),
          .begin = static_cast<int>(begin - first),
          .end = static_cast<int>(end - first)};
}

}  // namespace whynan::formats
