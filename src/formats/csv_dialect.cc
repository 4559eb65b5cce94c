#include <algorithm>
#include <set>

#include "base/text.h"
#include "formats/csv.h"
#include "formats/csv_header.h"
#include "io/read_error.h"

namespace whynan::formats {
namespace {

using namespace csv_header;

constexpr std::size_t kRowsToChoose = 200;
constexpr std::size_t kRowsToDescribe = 2000;
// Of a very wide table, it takes no more rows than it needs to tell the header from the data.
constexpr std::size_t kMostCells = std::size_t{1} << 21;
constexpr std::size_t kFewestRows = 4;
// Text this long is only the start of its file, and may end within a row.
constexpr std::size_t kShortestCutText = 8 << 10;

Content content_of(std::string_view cell) {
  if (spells_missing(cell) || is_spreadsheet_error(cell)) return Content::kGap;
  const std::string bare = without_unit(cell, unit_of(cell));
  return CsvDialect().number(bare, 0) ? Content::kNumber : Content::kText;
}

Rows rows_of(std::string_view text, std::size_t offset, char delimiter, std::size_t most) {
  CsvReader reader(io::open_memory(text.substr(offset)), {.delimiter = delimiter});
  Rows rows;
  bool follows_blank = false;
  std::size_t cells = 0;
  try {
    while (const CsvRow* read = rows.size() < most ? reader.next_of_any_kind() : nullptr) {
      Row row{.begin = offset, .end = offset + read->raw.size(), .follows_blank = follows_blank};
      offset = row.end;
      follows_blank = !read->is_data;
      if (!read->is_data) continue;
      row.cells.reserve(read->cells.size());
      for (const CsvCell& cell : read->cells) {
        row.cells.emplace_back(cell.text);
        row.contents.push_back(content_of(cell.text));
      }
      cells += row.cells.size();
      rows.push_back(std::move(row));
      if (cells > kMostCells) most = kFewestRows;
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
  if (text.size() < at + 6 || lower_case(text.substr(at, 4)) != "sep=") return 0;
  const std::size_t end = text.find_first_of("\r\n");
  if (end == std::string_view::npos || end <= at + 4) return 0;
  delimiter = text[at + 4];
  return end + (text.substr(end, 2) == "\r\n" ? 2 : 1);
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

std::vector<CsvColumn> name_columns(const Layout& layout, const Rows& body, std::size_t width) {
  if (!layout.header) return std::vector<CsvColumn>(width);
  std::vector<CsvColumn> columns(has_row_names(*layout.header, body, width) ? 1 : 0);
  for (const std::string& cell : names_in(layout)) {
    columns.push_back({.name = std::string(cell.starts_with("# ") ? cell.substr(2) : cell)});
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
  dialect.columns = name_columns(layout, body, width);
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
