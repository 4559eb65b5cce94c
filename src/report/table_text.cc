#include "report/table_text.h"

#include <fmt/format.h>

#include <algorithm>
#include <string_view>
#include <vector>

#include "report/text.h"

namespace whynan::report {
namespace {

std::string cell_text(const Fact& cell) {
  if (const auto* text = std::get_if<std::string>(&cell)) return printable(*text);
  if (const auto* number = std::get_if<double>(&cell)) return fmt::format("{:.4g}", *number);
  if (const auto* holds = std::get_if<bool>(&cell)) return *holds ? "yes" : "no";
  return std::to_string(std::get<std::int64_t>(cell));
}

bool is_number(const Fact& cell) {
  return std::holds_alternative<double>(cell) || std::holds_alternative<std::int64_t>(cell);
}

}  // namespace

std::string table_text(const Table& table, Style style) {
  std::vector<std::string> lines(table.rows.size() + 1);
  for (std::size_t column = 0; column < table.columns.size(); ++column) {
    std::vector<std::string> cells{printable(table.columns[column])};
    bool to_the_right = false;
    for (const std::vector<Fact>& row : table.rows) {
      cells.push_back(cell_text(row.at(column)));
      to_the_right = to_the_right || is_number(row[column]);
    }
    int width = 0;
    for (const std::string& cell : cells) width = std::max(width, width_of(cell));
    for (std::size_t index = 0; index < cells.size(); ++index) {
      const std::string padding(width - width_of(cells[index]), ' ');
      lines[index] += "  " + (to_the_right ? padding + cells[index] : cells[index] + padding);
    }
  }
  for (std::string& line : lines) line.erase(line.find_last_not_of(' ') + 1);
  lines.front() = style.paint(Tint::kBlue, lines.front());
  return fmt::format("{}\n{}\n", style.paint(Tint::kPlain, printable(table.title)),
                     fmt::join(lines, "\n"));
}

}  // namespace whynan::report
