#include <fast_float/fast_float.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "base/text.h"
#include "formats/csv.h"

namespace whynan::formats {
namespace {

constexpr std::size_t kLongestNumber = 400;  // The largest double, written out.
constexpr std::size_t kLongestMarker = 24;

bool is_digit(char c) { return c >= '0' && c <= '9'; }

std::size_t take_digits(std::string_view& text, std::string& plain) {
  const auto count =
      static_cast<std::size_t>(std::ranges::find_if_not(text, is_digit) - text.begin());
  plain.append(text.substr(0, count));
  text.remove_prefix(count);
  return count;
}

bool take_any(std::string_view& text, std::initializer_list<std::string_view> starts) {
  for (const std::string_view start : starts) {
    if (!text.starts_with(start)) continue;
    text.remove_prefix(start.size());
    return true;
  }
  return false;
}

// A number as a spreadsheet shows it, with `mark` before the decimals.
std::optional<double> read_shown(std::string_view text, char mark) {
  if (text.size() > kLongestNumber) return {};
  std::string plain;
  if (text.size() > 2 && text.starts_with('(') && text.ends_with(')')) {
    plain = "-";
    text = text.substr(1, text.size() - 2);
  } else if (text.ends_with('-')) {
    plain = "-";
    text.remove_suffix(1);
  } else if (take_any(text, {"-", "\u2212"})) {
    plain = "-";
  } else {
    take_any(text, {"+"});
  }
  if (text == "\u221e") return parse_number(plain + "inf");

  const bool starts_with_zero = text.starts_with('0');
  std::size_t group = take_digits(text, plain);
  if (group == 0 && !text.starts_with(mark)) return {};
  if (group >= 1 && group <= 3 && !starts_with_zero) {
    group = 3;
    while (
        take_any(text, {mark == '.' ? "," : ".", " ", "'", "\u00a0", "\u202f", "\u2019", "\xa0"})) {
      group = take_digits(text, plain);
      // India groups by two, but for the last three.
      if (group != 3 && (group != 2 || !text.starts_with(','))) return {};
    }
    if (group != 3) return {};
  }
  if (text.starts_with(mark)) {
    plain += '.';
    text.remove_prefix(1);
  } else if (text.starts_with('.')) {
    return {};
  }
  return parse_number(plain.append(text));
}

std::optional<double> read_with_point(std::string_view cell) {
  if (const auto value = parse_number(cell)) return value;
  return read_shown(cell, '.');
}

std::optional<double> read_with_comma(std::string_view cell) {
  if (cell.find_first_of(".,") == std::string_view::npos) return read_with_point(cell);
  return read_shown(cell, ',');
}

DecimalMark mark_of(const CsvDialect& dialect, std::size_t column) {
  return column < dialect.columns.size() ? dialect.columns[column].mark : DecimalMark::kUnknown;
}

}  // namespace

DecimalMark decimal_mark_of(std::string_view cell) {
  const bool fits_point = read_with_point(cell).has_value();
  if (fits_point == read_with_comma(cell).has_value()) return DecimalMark::kUnknown;
  return fits_point ? DecimalMark::kPoint : DecimalMark::kComma;
}

std::string_view unit_of(std::string_view cell) {
  for (const std::string_view unit : {"%", "$", "\u20ac", "\u00a3", "\u00a5", "\u20b9"}) {
    if (cell.find(unit) != std::string_view::npos) return unit;
  }
  return {};
}

std::string without_unit(std::string_view cell, std::string_view unit) {
  const std::size_t at = unit.empty() ? std::string_view::npos : cell.find(unit);
  if (at == std::string_view::npos) return std::string(cell);
  std::string_view before = trimmed(cell.substr(0, at));
  if (before.ends_with("\u00a0")) before.remove_suffix(2);
  return std::string(before).append(trimmed(cell.substr(at + unit.size())));
}

double CsvDialect::plain_number(std::string_view cell, std::size_t column) const {
  const DecimalMark mark = mark_of(*this, column);
  if (mark == DecimalMark::kComma || (mark == DecimalMark::kUnknown && delimiter == ';'))
    return NAN;
  double value = NAN;
  const char* end = std::to_address(cell.end());
  return fast_float::from_chars(std::to_address(cell.begin()), end, value).ptr == end ? value : NAN;
}

std::optional<CsvNumber> CsvDialect::number(std::string_view cell, std::size_t column) const {
  const DecimalMark mark = mark_of(*this, column);
  std::string bare;
  if (column < columns.size() && !columns[column].unit.empty()) {
    bare = without_unit(cell, columns[column].unit);
    cell = bare;
  }
  if (cell.empty()) return {};
  const auto certain = [](std::optional<double> value) {
    return value ? std::optional(CsvNumber{*value}) : std::nullopt;
  };
  if (mark == DecimalMark::kComma) return certain(read_with_comma(cell));
  const auto by_point = read_with_point(cell);
  if (mark == DecimalMark::kPoint) return certain(by_point);

  // Semicolons are the delimiter of the countries that write decimal commas.
  const bool is_comma_likely = delimiter == ';';
  const bool has_comma = cell.find(',') != std::string_view::npos;
  const bool has_doubtful_point = is_comma_likely && cell.find('.') != std::string_view::npos;
  if (!has_comma && !has_doubtful_point) return certain(by_point);
  const auto by_comma = read_with_comma(cell);
  if (!by_point || !by_comma) return certain(by_point ? by_point : by_comma);
  return CsvNumber{has_comma && is_comma_likely ? *by_comma : *by_point, true};
}

std::string CsvDialect::spell(double value, std::size_t column) const {
  std::string text = fmt::format("{}", value);
  if (mark_of(*this, column) == DecimalMark::kComma) std::ranges::replace(text, '.', ',');
  const std::string unit(column < columns.size() ? columns[column].unit : "");
  const bool follows = unit == "%" || mark_of(*this, column) == DecimalMark::kComma;
  return follows ? text + unit : unit + text;
}

bool spells_missing(std::string_view cell) {
  static constexpr std::string_view kMarkers[] = {
      "",       "na",      "n/a",     "n.a.",    "n.a",   "<na>",   "nan",       "-nan",
      "null",   "(null)",  "\\n",     "none",    "nil",   "nat",    "missing",   "unknown",
      "n/d",    "n.d.",    "nd",      "k.a.",    "k. a.", "?",      "undefined", "-",
      "--",     "---",     ".",       "..",      "...",   "\u2013", "\u2014",    "\u00a0",
      "1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan"};
  if (cell.size() > kLongestMarker) return false;
  return std::ranges::find(kMarkers, lower_case(cell)) != std::end(kMarkers);
}

bool is_spreadsheet_error(std::string_view cell) {
  if (cell.size() < 3 || cell.size() > 2 * kLongestMarker) return false;
  if (cell.starts_with("Err:")) return std::ranges::all_of(cell.substr(4), is_digit);
  if (!cell.starts_with('#')) return false;
  // In every language the errors are in capitals and end in `!` or `?`, but for "not available".
  static constexpr std::string_view kNotAvailable[] = {"#N/A",           "#NA",
                                                       "#N/A N/A",       "#NV",
                                                       "#N/D",           "#N/B",
                                                       "#I/T",           "#SAKNAS",
                                                       "#YOK",           "#HI\u00c1NYZIK",
                                                       "#\u041d/\u0414", "#NEN\u00cd_K_DISPOZICI"};
  if (std::ranges::find(kNotAvailable, cell) != std::end(kNotAvailable)) return true;
  if (cell.find_first_not_of('#') == std::string_view::npos) return true;  // A column too narrow.
  return (cell.ends_with('!') || cell.ends_with('?')) &&
         std::ranges::none_of(cell, [](char c) { return c >= 'a' && c <= 'z'; });
}

}  // namespace whynan::formats
