#include "scan/csv_table.h"
#include "scan/reader.h"

namespace whynan::scan {
namespace {

bool is_parquet(const Input& input) { return !input.encoding && input.head.starts_with("PAR1"); }

// Python lends the real reader, which is asked first.
void decline_parquet(const Input& /*input*/, Results& /*results*/) {
  throw io::ReadError(io::ReadError::Kind::kUnchecked,
                      "Parquet is read by the Python package: pip install whynan pyarrow");
}

}  // namespace

std::vector<Reader> table_readers() {
  return {{"Parquet", "rows", is_parquet, decline_parquet},
          {kTable, "rows", is_csv_table, scan_csv_table}};
}

}  // namespace whynan::scan
