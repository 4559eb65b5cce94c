#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "repair/imputer.h"
#include "scan/csv_table.h"

namespace whynan::scan {
namespace {

using formats::CsvRow;
using rules::CellFault;

// The distinct values that are kept to find medians, for all columns together.
constexpr std::size_t kValuesKept = std::size_t{1} << 20;
constexpr std::size_t kFewestValuesKept = 256;

class TableRepair {
 public:
  TableRepair(const Input& input, const Repairing& repairing)
      : repairing_(repairing), table_(input), columns_(input, table_.names()) {
    Results reported_before;
    table_.summarise(columns_, reported_before);
    suspects_ = columns_.judge();
    if (repairing.imputation) find_fillings(*repairing.imputation);
  }

  void write(io::Sink& sink) const {
    bool has_rows = false;
    formats::CsvReader reader = table_.rows();
    while (const CsvRow* row = reader.next_of_any_kind()) {
      if (!row->is_data) {
        sink.write(row->raw);
      } else if (const auto reason = reason_to_drop(*row)) {
        repairing_.log({table_.place_of(*row), "dropped the row: " + *reason});
      } else {
        sink.write(filled(*row));
        has_rows = true;
      }
    }
    if (has_rows) return;
    throw io::ReadError(io::ReadError::Kind::kUnchecked,
                        "every row has a fault, so none would be left; remove the columns that "
                        "have no good value, and fill the others with --impute");
  }

 private:
  std::optional<CellFault> harm_in(const Cell& cell, std::size_t column) const {
    const rules::ColumnVerdict& verdict = columns_.verdict(column);
    const auto fault = verdict.fault_of(cell);
    return fault && !verdict.tolerates(*fault) ? fault : std::nullopt;
  }

  void find_fillings(repair::Imputation how) {
    std::map<std::size_t, repair::Imputer> imputers;
    for (const std::size_t column : suspects_) {
      // A label that is made up teaches something false, and so does a number that is misread.
      if (columns_.verdict(column).is_named_like_a_label || columns_.summary(column).ambiguous > 0)
        continue;
      imputers.try_emplace(column, how,
                           std::max(kValuesKept / suspects_.size(), kFewestValuesKept));
    }
    formats::CsvReader reader = table_.rows();
    while (const CsvRow* row = reader.next()) {
      if (const auto misfit = table_.misfit_of(*row); misfit && !misfit->is_tolerated()) continue;
      for (auto& [column, imputer] : imputers) {
        const Cell cell = table_.cell(*row, column);
        if (cell.kind == Cell::Kind::kNumber && !harm_in(cell, column)) imputer.add(cell.value);
      }
    }
    for (const auto& [column, imputer] : imputers) {
      if (const auto value = imputer.result())
        fillings_[column] = table_.dialect().spell(*value, column);
    }
  }

  std::optional<std::string> reason_to_drop(const CsvRow& row) const {
    if (const auto misfit = table_.misfit_of(row); misfit && !misfit->is_tolerated()) {
      return "it " + rules::predicate_of(*misfit);
    }
    for (const std::size_t column : suspects_) {
      if (fillings_.contains(column) && column < row.cells.size()) continue;
      const auto fault = harm_in(table_.cell(row, column), column);
      if (fault && !columns_.verdict(column).is_of_whole_column(*fault)) {
        return fmt::format("`{}` {}", table_.names()[column], rules::predicate_of(*fault));
      }
    }
    return {};
  }

  std::string filled(const CsvRow& row) const {
    std::map<std::size_t, std::string> changes;
    for (const auto& [column, filling] : fillings_) {
      const auto fault = harm_in(table_.cell(row, column), column);
      if (!fault) continue;
      changes[column] = filling;
      repairing_.log({table_.place_of(row, column),
                      fmt::format("filled in {}: `{}` {}", filling, table_.names()[column],
                                  rules::predicate_of(*fault))});
    }
    return formats::with_cells(row, changes, table_.dialect());
  }

  const Repairing& repairing_;
  CsvTable table_;
  ColumnScan columns_;
  std::vector<std::size_t> suspects_;
  std::map<std::size_t, std::string> fillings_;  // By column.
};

}  // namespace

void repair_csv_table(const Input& input, const Repairing& repairing, io::Sink& sink) {
  TableRepair(input, repairing).write(sink);
}

}  // namespace whynan::scan
