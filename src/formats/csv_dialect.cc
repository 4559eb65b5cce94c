#include <algorithm>
#include <set>
#include <span>

#include "formats/csv.h"
#include "io/read_error.h"
#include "io/text.h"

namespace whynan::formats {
namespace {

constexpr std::size_t kRowsToChoose = 200;
constexpr std::size_t kRowsToDescribe = 2000;
// Text this long is only the start of its file, and may end within a row.
constexpr std::size_t kShortestCutText = 8 << 10;

enum class Content { kGap, kNumber, kText };

struct Row {
  std::vector<std::string> cells;
  std::vector<Content> contents;
  std::size_t begin = 0, end = 0;
  bool follows_blank = false;

  std::size_t count(Content content) const {
    return static_cast<std::size_t>(std::ranges::count(contents, content));
  }
  std::size_t filled() const { return cells.size() - count(Content::kGap); }
};

using Rows = std::vector<Row>;
using NumericColumns = std::vector<bool>;

Content content_of(std::string_view cell) {
  if (spells_missing(cell) || is_spreadsheet_error(cell)) return Content::kGap;
  const std::string bare = without_unit(cell, unit_of(cell));
  return CsvDialect().number(bare, 0) ? Content::kNumber : Content::kText;
}

Rows rows_of(std::string_view text, std::size_t offset, char delimiter, std::size_t most) {
  CsvReader reader(io::open_memory(text.substr(offset)), {.delimiter = delimiter});
  Rows rows;
  bool follows_blank = false;
  try {
    while (const CsvRow* read = rows.size() < most ? reader.next_of_any_kind() : nullptr) {
      Row row{.begin = offset, .end = offset + read->raw.size(), .follows_blank = follows_blank};
      offset = row.end;
      follows_blank = !read->is_data;
      if (!read->is_data) continue;
      for (const CsvCell& cell : read->cells) {
        row.cells.emplace_back(cell.text);
        row.contents.push_back(content_of(cell.text));
      }
      rows.push_back(std::move(row));
    }
  } catch (const io::ReadError&) {
    return rows;  // The text may end within quotes. If the file does too, its reader will say so.
  }
  if (text.size() >= kShortestCutText && offset == text.size() && rows.size() > 1) rows.pop_back();
  return rows;
}

struct Width {
  std::size_t cells = 0;
  std::size_t rows = 0;
};

// Titles and comments have one cell, and in a short file they may outnumber the rows.
Width usual_width(const Rows& rows) {
  std::map<std::size_t, std::size_t> counts;
  for (const Row& row : rows) {
    if (!counts.empty() || row.cells.size() > 1) ++counts[row.cells.size()];
  }
  Width usual{1, 0};
  for (const auto& [cells, count] : counts) {
    if (count >= usual.rows) usual = {cells, count};
  }
  return usual;
}

// Rows of one width, whose cells are numbers or at least hold no other delimiter.
double fit_of(const Rows& rows, char delimiter) {
  const Width width = usual_width(rows);
  if (width.cells < 2 || width.rows * 4 < rows.size()) return 0;
  double cells = 0, numbers = 0, unsplit = 0;
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < row.cells.size(); ++i, ++cells) {
      if (row.contents[i] == Content::kNumber) {
        ++numbers;
      } else if (row.cells[i].find_first_of(",;\t|") != std::string::npos) {
        ++unsplit;
      }
    }
  }
  // All prose has spaces.
  if (delimiter == ' ' && numbers < 0.4 * cells) return 0;
  return 2 * static_cast<double>(width.rows) / static_cast<double>(rows.size()) + 1 +
         (numbers / 2 - unsplit) / cells;
}

// Under a single name, `1,5` is one number.
bool is_one_numeric_column(const Rows& lines) {
  if (lines.size() < 2 || lines[0].contents[0] != Content::kText) return false;
  if (lines[0].cells[0].find_first_of(",;\t|") != std::string::npos) return false;
  return std::all_of(lines.begin() + 1, lines.end(),
                     [](const Row& line) { return line.contents[0] != Content::kText; });
}

char choose_delimiter(std::string_view text) {
  if (is_one_numeric_column(rows_of(text, 0, '\0', kRowsToChoose))) return '\0';
  char best = '\0';
  double best_fit = 0;
  for (const char delimiter : {'\t', ';', ',', '|', ' '}) {
    if (delimiter == ' ' && best != '\0') break;
    if (text.find(delimiter) == std::string_view::npos) continue;
    const double fit = fit_of(rows_of(text, 0, delimiter, kRowsToChoose), delimiter);
    if (fit <= best_fit) continue;
    best = delimiter;
    best_fit = fit;
  }
  return best;
}

// Excel's `sep=;`. Returns the length of its line.
std::size_t read_stated_delimiter(std::string_view text, char& delimiter) {
  const std::size_t at = text.starts_with('"') ? 1 : 0;
  if (text.size() < at + 6 || io::lower_case(text.substr(at, 4)) != "sep=") return 0;
  const std::size_t end = text.find_first_of("\r\n");
  if (end == std::string_view::npos || end <= at + 4) return 0;
  delimiter = text[at + 4];
  return end + (text.substr(end, 2) == "\r\n" ? 2 : 1);
}

NumericColumns numeric_columns(const Rows& rows, std::size_t width) {
  std::vector<int> lead(width, 0);
  for (const Row& row : rows) {
    if (row.cells.size() != width) continue;
    for (std::size_t i = 0; i < width; ++i) {
      if (row.contents[i] != Content::kGap) lead[i] += row.contents[i] == Content::kNumber ? 2 : -1;
    }
  }
  NumericColumns is_numeric(width);
  for (std::size_t i = 0; i < width; ++i) is_numeric[i] = lead[i] > 0;
  return is_numeric;
}

// How many of the numeric columns have `content` in this row.
std::size_t count_in(const Row& row, const NumericColumns& is_numeric, Content content) {
  std::size_t count = 0;
  for (std::size_t i = 0; i < std::min(row.cells.size(), is_numeric.size()); ++i) {
    if (is_numeric[i] && row.contents[i] == content) ++count;
  }
  return count;
}

// `0,1,2` as pandas writes it, or years.
bool counts_up(const Row& row) {
  std::vector<double> numbers;
  for (const std::string& cell : row.cells) {
    const auto number = io::parse_number(cell);
    if (!number) continue;
    if (cell.find('.') != std::string::npos) return false;
    if (!numbers.empty() && *number != numbers.back() + 1) return false;
    numbers.push_back(*number);
  }
  return numbers.size() >= 3 && (numbers[0] == 0 || (numbers[0] > 1800 && numbers[0] < 2200));
}

bool holds_names(const Row& row, const NumericColumns& is_numeric) {
  const std::size_t numbers = count_in(row, is_numeric, Content::kNumber);
  const std::size_t texts = count_in(row, is_numeric, Content::kText);
  if (texts > numbers || texts * 4 > is_numeric.size() + 4 || counts_up(row)) return true;
  // pandas and R leave the name of their index empty.
  return row.cells[0].empty() && row.count(Content::kText) + 1 == is_numeric.size();
}

bool holds_units(const Row& row, const NumericColumns& is_numeric) {
  if (row.count(Content::kNumber) > 0) return false;
  if (count_in(row, is_numeric, Content::kText) >= 2) return true;
  const auto is_no_unit = [](const std::string& cell) { return cell.empty() || cell == "-"; };
  return std::ranges::count(is_numeric, false) > 0 && std::ranges::all_of(row.cells, is_no_unit);
}

bool is_title(const Row& row, std::size_t width) {
  if (row.cells.size() != width) {
    return row.cells[0].starts_with("# ") || row.count(Content::kNumber) * 2 <= row.cells.size();
  }
  // A spreadsheet pads a title to the width of the table.
  const auto padding = std::span(row.cells).subspan(width > 4 ? 2 : 1);
  return width > 1 && row.contents[0] == Content::kText &&
         std::ranges::all_of(padding, &std::string::empty);
}

// The header, or the first row of data.
std::size_t first_below_titles(const Rows& rows, const NumericColumns& is_numeric) {
  const auto is_a_title = [&](const Row& row) { return is_title(row, is_numeric.size()); };
  auto first = std::ranges::find_if_not(rows, is_a_title);
  if (first == rows.end()) return 0;
  if (!holds_names(*first, is_numeric)) return static_cast<std::size_t>(first - rows.begin());
  // A title with as many cells as the header has a blank row below it, and the names of groups of
  // columns are fewer than the names below them.
  for (auto row = first + 1; row != rows.end(); ++row) {
    if (is_a_title(*row)) continue;
    if (!holds_names(*row, is_numeric) || row->count(Content::kNumber) > 0) break;
    if (row->follows_blank || row->filled() > first->filled() + 1) first = row;
  }
  return static_cast<std::size_t>(first - rows.begin());
}

struct Layout {
  const Row* header = nullptr;
  std::size_t first_data = 0;
};

Layout layout_of(const Rows& rows, const NumericColumns& is_numeric) {
  const std::size_t first = first_below_titles(rows, is_numeric);
  if (holds_names(rows[first], is_numeric)) {
    const bool has_units = first + 2 < rows.size() && holds_units(rows[first + 1], is_numeric);
    return {&rows[first], first + (has_units ? 2 : 1)};
  }
  // Among words alone, nothing tells a header from data, and most tables have one.
  if (std::ranges::count(is_numeric, true) == 0) return {&rows[first], first + 1};
  // What looked like a title is the header, if the rows do not fit it or begin with gaps.
  for (std::size_t i = first; i-- > 0;) {
    const Row& above = rows[i];
    const bool is_all_names = above.count(Content::kNumber) == 0 && above.cells.size() > 1;
    if (is_all_names && (above.filled() > 1 || is_numeric.size() == 2)) return {&above, i + 1};
  }
  return {nullptr, first};
}

// R gives its row names no cell in the header.
bool has_row_names(const Row& header, const Rows& body, std::size_t width) {
  if (header.cells.size() + 1 != width) return false;
  std::set<std::string> names;
  bool uses_last_cell = false;
  for (const Row& row : body) {
    if (!names.insert(row.cells[0]).second) return false;
    uses_last_cell |= row.cells.size() == width && !row.cells.back().empty();
  }
  return uses_last_cell;
}

std::vector<CsvColumn> name_columns(const Row* header, const Rows& body, std::size_t width) {
  if (!header) return std::vector<CsvColumn>(width);
  std::vector<CsvColumn> columns(has_row_names(*header, body, width) ? 1 : 0);
  for (const std::string& cell : header->cells) {
    columns.push_back({.name = io::as_utf8(cell.starts_with("# ") ? cell.substr(2) : cell)});
  }
  return columns;
}

std::string_view usual_unit(const Rows& body, std::size_t column) {
  std::map<std::string_view, int> counts{{"", 0}};
  for (const Row& row : body) {
    if (column < row.cells.size() && row.contents[column] == Content::kNumber)
      ++counts[unit_of(row.cells[column])];
  }
  return std::ranges::max_element(counts, {}, [](const auto& unit) { return unit.second; })->first;
}

void describe_numbers(const Rows& body, std::vector<CsvColumn>& columns) {
  const NumericColumns is_numeric = numeric_columns(body, columns.size());
  std::vector<int> comma_lead(columns.size(), 0);
  int overall_lead = 0;
  for (const Row& row : body) {
    if (row.cells.size() != columns.size()) continue;
    for (std::size_t i = 0; i < columns.size(); ++i) {
      if (!is_numeric[i]) continue;
      const DecimalMark mark = decimal_mark_of(without_unit(row.cells[i], unit_of(row.cells[i])));
      if (mark == DecimalMark::kUnknown) continue;
      comma_lead[i] += mark == DecimalMark::kComma ? 1 : -1;
      overall_lead += mark == DecimalMark::kComma ? 1 : -1;
    }
  }
  for (std::size_t i = 0; i < columns.size(); ++i) {
    // One odd cell among whole numbers does not make a convention.
    const int lead = std::abs(comma_lead[i]) > 1 ? comma_lead[i] : overall_lead;
    columns[i].is_numeric = is_numeric[i];
    columns[i].unit = usual_unit(body, i);
    if (lead != 0) columns[i].mark = lead > 0 ? DecimalMark::kComma : DecimalMark::kPoint;
  }
}

}  // namespace

std::optional<CsvDialect> sniff_csv(std::string_view text) {
  CsvDialect dialect;
  const std::size_t offset = read_stated_delimiter(text, dialect.delimiter);
  if (offset == 0) dialect.delimiter = choose_delimiter(text);
  const Rows rows = rows_of(text, offset, dialect.delimiter, kRowsToDescribe);
  if (rows.empty()) return {};

  const std::size_t width = usual_width(rows).cells;
  const Layout layout = layout_of(rows, numeric_columns(rows, width));
  Rows body(rows.begin() + static_cast<std::ptrdiff_t>(layout.first_data), rows.end());
  dialect.has_header = layout.header != nullptr;
  dialect.title_rows =
      layout.header ? static_cast<std::size_t>(layout.header - rows.data()) : layout.first_data;
  dialect.body_offset = layout.first_data > 0 ? rows[layout.first_data - 1].end : offset;
  dialect.columns = name_columns(layout.header, body, width);
  // A delimiter at the end of every row makes no column.
  const auto is_unused = [&](std::size_t i) {
    return dialect.columns[i].name.empty() && std::ranges::all_of(body, [&](const Row& row) {
             return i >= row.cells.size() || row.cells[i].empty();
           });
  };
  while (dialect.columns.size() > 1 && is_unused(dialect.columns.size() - 1))
    dialect.columns.pop_back();
  for (Row& row : body) {
    while (row.cells.size() > dialect.columns.size() && row.cells.back().empty())
      row.cells.pop_back();
    if (row.cells.size() == dialect.columns.size()) ++dialect.regular_rows;
  }
  dialect.rows = body.size();
  describe_numbers(body, dialect.columns);
  return dialect;
}

}  // namespace whynan::formats
