#include "report/quote.h"

#include <algorithm>
#include <cstddef>
#include <string_view>
#include <vector>

#include "report/text.h"

namespace whynan::report {
namespace {

constexpr std::string_view kCut = "...";
constexpr std::string_view kBlanks = " \t\r\n";

// Half-open, in bytes or in glyphs.
struct Span {
  std::size_t begin = 0;
  std::size_t end = 0;
};

Span marked_bytes(const Excerpt& excerpt, std::string_view line) {
  const auto inside = [line](int offset) {
    return std::min(static_cast<std::size_t>(std::max(offset, 0)), line.size());
  };
  const Span asked{inside(excerpt.begin), inside(excerpt.end)};
  if (asked.begin < asked.end) return asked;
  return {std::min(line.find_first_not_of(kBlanks), line.size()), line.size()};
}

std::size_t glyph_at(const std::vector<Glyph>& glyphs, std::size_t offset) {
  return static_cast<std::size_t>(std::ranges::lower_bound(glyphs, offset, {}, &Glyph::offset) -
                                  glyphs.begin());
}

// The marked glyphs that fit, then as much as fits on both sides of them.
Span window_around(const std::vector<Glyph>& glyphs, Span mark, int columns) {
  Span window{mark.begin, mark.begin};
  const auto take = [&](std::size_t index) {
    if (glyphs[index].width > columns) return false;
    columns -= glyphs[index].width;
    return true;
  };
  while (window.end < mark.end && take(window.end)) ++window.end;
  while (true) {
    const bool left = window.begin > 0 && take(window.begin - 1);
    const bool right = window.end < glyphs.size() && take(window.end);
    if (left) --window.begin;
    if (right) ++window.end;
    if (!left && !right) return window;
  }
}

}  // namespace

Quote quote(const Excerpt& excerpt, int columns) {
  std::string_view line = excerpt.text;
  line = line.substr(0, line.find_last_not_of(kBlanks) + 1);
  const std::vector<Glyph> glyphs = glyphs_of(line);
  const Span bytes = marked_bytes(excerpt, line);
  const Span mark{glyph_at(glyphs, bytes.begin), glyph_at(glyphs, bytes.end)};

  constexpr int kCutWidth = static_cast<int>(kCut.size());
  Span window{0, glyphs.size()};
  if (width_of(line) > columns) window = window_around(glyphs, mark, columns - 2 * kCutWidth);

  Quote quoted{.text = "", .mark_column = 0, .mark_width = 0};
  if (window.begin > 0) {
    quoted.text = kCut;
    quoted.mark_column = kCutWidth;
  }
  for (std::size_t index = window.begin; index < window.end; ++index) {
    quoted.text += glyphs[index].text;
    if (index < mark.begin) {
      quoted.mark_column += glyphs[index].width;
    } else if (index < mark.end) {
      quoted.mark_width += glyphs[index].width;
    }
  }
  if (window.end < glyphs.size()) quoted.text += kCut;
  quoted.mark_width = std::max(quoted.mark_width, 1);
  return quoted;
}

}  // namespace whynan::report
