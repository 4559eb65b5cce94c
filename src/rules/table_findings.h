#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "evidence/column.h"
#include "finding/finding.h"
#include "rules/column_verdict.h"

namespace whynan::rules {

// The cells of one column that have one fault.
struct FaultyCells {
  CellFault fault = CellFault::kMissing;
  std::int64_t count = 0;
  std::vector<Place> places{};       // The first few.
  std::vector<std::string> texts{};  // The first few that differ.
};

Finding describe_cells(const ColumnSummary& column, const ColumnVerdict& verdict,
                       const FaultyCells& cells);
// What follows a column's name: "is missing".
std::string predicate_of(CellFault fault);

std::optional<Finding> check_constant(const ColumnSummary& column, const ColumnVerdict& verdict,
                                      const std::string& file);

struct MisfitRow {
  enum class Kind { kTooLong, kLacksNumbers, kLacksText, kRepeatsHeader };

  Kind kind = Kind::kTooLong;
  std::size_t cells = 0;
  std::size_t columns = 0;

  // A loader fills in text that is left off the end of a row, and no harm comes of it.
  bool is_tolerated() const { return kind == Kind::kLacksText; }
};

// What follows "the row": "repeats the header".
std::string predicate_of(const MisfitRow& row);
Finding describe_row(const MisfitRow& row, Place place);

}  // namespace whynan::rules
