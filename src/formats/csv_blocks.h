#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "formats/csv.h"

namespace whynan::formats {

// Whole rows, which can be read without the rest of the file.
struct CsvBlock {
  std::string text{};
  bool is_first = false;
  bool is_last = false;

  // It counts lines and records from the start of the block, which must outlive it.
  CsvReader rows(const CsvDialect& dialect) const;
};

// Cuts delimited text between rows, about every megabyte.
class CsvBlocks {
 public:
  CsvBlocks(io::SourcePtr text, const CsvDialect& dialect);
  // False at the end.
  bool next(CsvBlock& block);

 private:
  // The end of the last whole row, or 0.
  std::size_t last_boundary(std::string_view text, std::size_t from) const;
  bool starts_cell(std::string_view text, std::size_t from, std::size_t quote) const;

  io::SourcePtr source_;
  char delimiter_;
  std::size_t body_offset_;
  std::string rest_;
  bool is_first_ = true;
  bool is_drained_ = false;
};

}  // namespace whynan::formats
