#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

// Tells the titles and the header of a table from its data, by the first rows.
namespace whynan::formats::csv_header {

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

NumericColumns numeric_columns(const Rows& rows, std::size_t width);

struct Layout {
  const Row* header = nullptr;  // The first of its rows.
  std::size_t levels = 1;       // Its rows of names or units.
  std::size_t first_data = 0;
};

// `rows` is not empty, and must outlive the result.
Layout layout_of(const Rows& rows, const NumericColumns& is_numeric);

// Where the first row of the header repeats a name, the rows below it complete the names.
std::vector<std::string> names_in(const Layout& layout);

}  // namespace whynan::formats::csv_header
