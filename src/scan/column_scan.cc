#include "scan/column_scan.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "io/text.h"

namespace whynan::scan {
namespace {

constexpr std::int64_t kCellsLocated = 10;
constexpr std::size_t kTextsNamed = 3;
constexpr std::size_t kLongestText = 40;

}  // namespace

ColumnScan::ColumnScan(const Input& input, const std::vector<std::string>& names) : input_(input) {
  summaries_.reserve(names.size());
  for (const std::string& name : names) summaries_.push_back({.name = name});
}

void ColumnScan::add_summaries(const std::vector<ColumnSummary>& later) {
  for (std::size_t column = 0; column < later.size(); ++column) {
    summaries_.at(column).merge(later[column]);
  }
}

void ColumnScan::add_numbers(std::size_t column, std::span<const double> values,
                             std::int64_t first_record, std::span<const std::int64_t> rows) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    add(column, Cell::of(values[i]), [&] {
      const std::int64_t row = rows.empty() ? static_cast<std::int64_t>(i) : rows[i];
      return std::pair(Place{.record = first_record + row},
                       std::isnan(values[i]) ? "NaN" : fmt::format("{:.7g}", values[i]));
    });
  }
}

std::vector<std::size_t> ColumnScan::judge() {
  is_judged_ = true;
  verdicts_.clear();
  std::vector<std::size_t> suspects;
  for (const ColumnSummary& summary : summaries_) {
    verdicts_.push_back(rules::judge_column(summary, *input_.expected));
    if (verdicts_.back().has_faults) suspects.push_back(verdicts_.size() - 1);
  }
  return suspects;
}

rules::FaultyCells* ColumnScan::count_fault(std::size_t column, const Cell& cell) {
  const auto fault = verdict(column).fault_of(cell);
  if (!fault) return nullptr;
  rules::FaultyCells& faulty = faults_[{column, *fault}];
  faulty.fault = *fault;
  return ++faulty.count <= kCellsLocated ? &faulty : nullptr;
}

void ColumnScan::keep(std::size_t column, rules::FaultyCells& faulty, Place place,
                      std::string_view text) const {
  std::string shown = io::as_utf8(text);
  const std::size_t end = std::min(shown.find_first_of("\r\n"), kLongestText);
  if (end < shown.size()) shown = shown.substr(0, end) + "...";
  if (faulty.texts.size() < kTextsNamed && std::ranges::count(faulty.texts, shown) == 0) {
    faulty.texts.push_back(std::move(shown));
  }
  // A list may hold many faulty values in one row.
  if (!faulty.places.empty() && faulty.places.back().record == place.record) return;
  place.file = input_.name;
  place.field = summaries_[column].name;
  faulty.places.push_back(std::move(place));
}

void ColumnScan::report(Results& results) const {
  // Each message counts the cells of its own file.
  const auto sort_of = [&](std::size_t column) {
    return fmt::format("{}\n{:08}", input_.name, column);
  };
  for (const auto& [key, faulty] : faults_) {
    const std::size_t column = key.first;
    results.findings.add(rules::describe_cells(summary(column), verdict(column), faulty),
                         sort_of(column), faulty.count);
  }
  for (std::size_t column = 0; column < verdicts_.size(); ++column) {
    if (auto finding = rules::check_constant(summary(column), verdict(column), input_.name)) {
      results.findings.add(std::move(*finding), summary(column).name);
    }
  }
}

}  // namespace whynan::scan
