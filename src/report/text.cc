#include "report/text.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>

namespace whynan::report {
namespace {

constexpr int kTabWidth = 4;

struct Range {
  std::uint32_t first;
  std::uint32_t last;
};

// C0 and C1 controls, line separators, and the marks that reverse the direction of text.
constexpr auto kControls =
    std::to_array<Range>({{0x00, 0x1F}, {0x7F, 0x9F}, {0x2028, 0x202E}, {0x2066, 0x2069}});
constexpr auto kZeroWidth =
    std::to_array<Range>({{0x0300, 0x036F}, {0x200B, 0x200F}, {0xFE00, 0xFE0F}, {0xFEFF, 0xFEFF}});
// The main East Asian and emoji blocks. `wcwidth` would tie the output to the process's locale.
constexpr auto kDoubleWidth = std::to_array<Range>({{0x1100, 0x115F},
                                                    {0x2E80, 0xA4CF},
                                                    {0xAC00, 0xD7A3},
                                                    {0xF900, 0xFAFF},
                                                    {0xFE30, 0xFE6F},
                                                    {0xFF00, 0xFF60},
                                                    {0xFFE0, 0xFFE6},
                                                    {0x1F300, 0x1FAFF},
                                                    {0x20000, 0x3FFFD}});

bool is_in(std::span<const Range> ranges, std::uint32_t code) {
  return std::ranges::any_of(
      ranges, [code](Range range) { return range.first <= code && code <= range.last; });
}

struct Character {
  std::uint32_t code;
  std::size_t size;
};

std::optional<Character> first_character(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  if (lead < 0x80) return Character{lead, 1};
  if (lead < 0xC0 || lead >= 0xF8) return std::nullopt;

  const std::size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  if (text.size() < size) return std::nullopt;
  std::uint32_t code = lead & (0x7FU >> size);
  for (const char byte : text.substr(1, size - 1)) {
    const auto bits = static_cast<unsigned char>(byte);
    if ((bits & 0xC0U) != 0x80) return std::nullopt;
    code = (code << 6U) | (bits & 0x3FU);
  }

  constexpr std::array<std::uint32_t, 5> kSmallestOfSize = {0, 0, 0x80, 0x800, 0x10000};
  const bool is_surrogate = 0xD800 <= code && code <= 0xDFFF;
  if (code < kSmallestOfSize[size] || code > 0x10FFFF || is_surrogate) return std::nullopt;
  return Character{code, size};
}

Glyph escape(std::uint32_t code, std::size_t offset) {
  std::string text = code < 0x100 ? fmt::format("\\x{:02x}", code) : fmt::format("\\u{:04x}", code);
  const int width = static_cast<int>(text.size());
  return {std::move(text), width, offset};
}

void wrap_line(std::string_view line, int columns, std::vector<std::string>& lines) {
  std::size_t start = 0;
  std::size_t end = 0;
  while (end < line.size()) {
    const std::size_t word = line.find_first_not_of(' ', end);
    if (word == std::string_view::npos) break;
    const std::size_t word_end = std::min(line.find(' ', word), line.size());
    if (end > start && width_of(line.substr(start, word_end - start)) > columns) {
      lines.emplace_back(line.substr(start, end - start));
      start = word;
    }
    end = word_end;
  }
  lines.emplace_back(line.substr(start, end - start));
}

}  // namespace

std::string valid_utf8(std::string_view text) {
  std::string valid;
  while (!text.empty()) {
    const auto character = first_character(text);
    valid += character ? text.substr(0, character->size) : "\xEF\xBF\xBD";
    text.remove_prefix(character ? character->size : 1);
  }
  return valid;
}

std::vector<Glyph> glyphs_of(std::string_view text) {
  std::vector<Glyph> glyphs;
  for (std::size_t offset = 0; offset < text.size();) {
    const auto character = first_character(text.substr(offset));
    if (!character) {
      glyphs.push_back(escape(static_cast<unsigned char>(text[offset]), offset));
      ++offset;
      continue;
    }
    const auto [code, size] = *character;
    if (code == '\t') {
      glyphs.push_back({std::string(kTabWidth, ' '), kTabWidth, offset});
    } else if (is_in(kControls, code)) {
      glyphs.push_back(escape(code, offset));
    } else {
      const int width = is_in(kZeroWidth, code) ? 0 : is_in(kDoubleWidth, code) ? 2 : 1;
      glyphs.push_back({std::string(text.substr(offset, size)), width, offset});
    }
    offset += size;
  }
  return glyphs;
}

std::string printable(std::string_view text) {
  std::string shown;
  for (const Glyph& glyph : glyphs_of(text)) shown += glyph.text;
  return shown;
}

int width_of(std::string_view text) {
  int width = 0;
  for (const Glyph& glyph : glyphs_of(text)) width += glyph.width;
  return width;
}

std::vector<std::string> wrap(std::string_view text, int columns) {
  std::vector<std::string> lines;
  while (!text.empty()) {
    const std::size_t end = std::min(text.find('\n'), text.size());
    wrap_line(printable(text.substr(0, end)), columns, lines);
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return lines;
}

}  // namespace whynan::report
