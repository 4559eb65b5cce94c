#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "scan/column_scan.h"
#include "scanning.h"

namespace whynan::bindings {
namespace {

template <typename T>
using Vector = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void add(scan::ColumnScan& columns, std::size_t column, const Vector<double>& values,
         std::int64_t first_row, const std::optional<Vector<std::int64_t>>& rows) {
  if (rows && rows->size() != values.size()) throw nb::value_error("each value needs one row");
  const nb::gil_scoped_release unlocked;
  columns.add_numbers(
      column, {values.data(), values.size()}, first_row,
      rows ? std::span(rows->data(), rows->size()) : std::span<const std::int64_t>());
}

}  // namespace

void bind_tables(nb::module_& m) {
  using namespace nb::literals;
  nb::class_<scan::ColumnScan>(
      m, "ColumnScan",
      "Add all values, `judge`, add those of the suspect columns again, and `report`.")
      .def(
          "__init__",
          [](scan::ColumnScan* self, const Scanning& scanning,
             const std::vector<std::string>& names) {
            new (self) scan::ColumnScan(scanning.input, names);
          },
          "scanning"_a, "names"_a, nb::keep_alive<1, 2>())
      .def("add", add, "column"_a, "values"_a, "first_row"_a, "rows"_a = nb::none(),
           "A missing value is NaN. For lists, `rows` gives each value's row, from `first_row`.")
      .def("judge", &scan::ColumnScan::judge, "The suspect columns.")
      .def(
          "report",
          [](const scan::ColumnScan& columns, Scanning& scanning, std::int64_t rows) {
            columns.report(scanning.results);
            scanning.results.items += rows;
          },
          "scanning"_a, "rows"_a);
}

}  // namespace whynan::bindings
