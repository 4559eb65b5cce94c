#include "report/text.h"

#include <fmt/core.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <utility>

namespace whynan::report {
namespace {

constexpr int kTabWidth = 4;

struct Character {
  std::int32_t code;
  std::size_t size;
};

std::optional<Character> first_character(std::string_view text) {
  std::int32_t code = 0;
  const auto size =
      utf8proc_iterate(reinterpret_cast<const std::uint8_t*>(text.data()), std::ssize(text), &code);
  if (size <= 0) return std::nullopt;
  return Character{code, static_cast<std::size_t>(size)};
}

// Controls, line separators, and the marks that reverse the direction of text.
bool steers_a_terminal(std::int32_t code) {
  constexpr std::array kCategories{UTF8PROC_CATEGORY_CC, UTF8PROC_CATEGORY_ZL,
                                   UTF8PROC_CATEGORY_ZP};
  constexpr std::array kDirections{
      UTF8PROC_BIDI_CLASS_LRE, UTF8PROC_BIDI_CLASS_RLE, UTF8PROC_BIDI_CLASS_LRO,
      UTF8PROC_BIDI_CLASS_RLO, UTF8PROC_BIDI_CLASS_PDF, UTF8PROC_BIDI_CLASS_LRI,
      UTF8PROC_BIDI_CLASS_RLI, UTF8PROC_BIDI_CLASS_FSI, UTF8PROC_BIDI_CLASS_PDI};
  const int direction = utf8proc_get_property(code)->bidi_class;
  return std::ranges::count(kCategories, utf8proc_category(code)) > 0 ||
         std::ranges::count(kDirections, direction) > 0;
}

Glyph escape(std::int32_t code, std::size_t offset) {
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
    valid += character ? text.substr(0, character->size)
                       : escape(static_cast<unsigned char>(text.front()), 0).text;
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
    } else if (steers_a_terminal(code)) {
      glyphs.push_back(escape(code, offset));
    } else {
      glyphs.push_back({std::string(text.substr(offset, size)), utf8proc_charwidth(code), offset});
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
