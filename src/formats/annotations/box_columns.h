#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "evidence/sample.h"
#include "formats/csv.h"

namespace whynan::formats::annotations {

// Which column of a box list holds what.
struct BoxColumns {
  enum class Form { kCorners, kCornerAndSize, kCentreAndSize };

  CsvDialect dialect;
  Form form = Form::kCorners;
  std::array<std::size_t, 4> box{};
  std::size_t image = 0;
  std::optional<std::size_t> label;
  std::optional<std::size_t> width;
  std::optional<std::size_t> height;
  std::optional<std::size_t> angle;
  bool is_normalised = false;

  Corners corners_of(const std::array<double, 4>& cells) const;
  std::array<double, 4> cells_of(const Corners& corners) const;
};

// None for a table of anything else.
std::optional<BoxColumns> find_box_columns(std::string_view head);

}  // namespace whynan::formats::annotations
