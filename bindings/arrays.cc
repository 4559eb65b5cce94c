#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <optional>
#include <stdexcept>
#include <string>

#include "bindings.h"
#include "formats/array_data.h"
#include "numeric/dtype.h"
#include "scan/array_scan.h"
#include "scanning.h"
#include "tensor.h"

namespace whynan::bindings {
namespace {

using namespace nb::literals;

void add_piece(const TensorView& piece, const ArrayInfo& info, std::int64_t& left,
               ArraySink& sink) {
  const std::int64_t count = piece.shape.size() == 1 ? piece.shape.front() : -1;
  const bool is_dense = count <= 1 || piece.strides.empty() || piece.strides.front() == 1;
  if (count < 0 || count > left || !is_dense || piece.dtype != info.dtype) {
    throw std::logic_error("expected the next values of the array, flat and of one dtype");
  }
  left -= count;
  const nb::gil_scoped_release unlocked;
  sink.add({static_cast<const char*>(piece.data), count * size_of(piece.dtype)});
}

void scan_array(scan::ArrayScan& scan, const std::string& name, const Shape& shape,
                const nb::iterable& pieces, std::int64_t parts,
                std::optional<std::int64_t> sample) {
  ArrayInfo info{.name = {name, sample}, .shape = shape, .parts = parts};
  std::int64_t left = formats::bytes_in(shape, parts);
  std::unique_ptr<ArraySink> sink;
  for (const nb::handle each : pieces) {
    const BorrowedTensor piece(each);
    if (!sink) {
      info.dtype = piece.view().dtype;
      sink = scan.open(info);
    }
    add_piece(piece.view(), info, left, *sink);
  }
  if (left > 0) throw std::logic_error("the pieces do not fill the array's shape");
  if (sink) sink->finish();
}

}  // namespace

void bind_arrays(nb::module_& m) {
  nb::class_<scan::ArrayScan>(m, "ArrayScan",
                              "Runs the rules for arrays. Valid for as long as its `Scanning` is.")
      .def(
          "__init__",
          [](scan::ArrayScan* self, const Scanning& scanning) {
            new (self) scan::ArrayScan(scanning.input, scanning.results);
          },
          "scanning"_a, nb::keep_alive<1, 2>())
      .def("scan", scan_array, "name"_a, "shape"_a, "pieces"_a, "parts"_a = 1,
           "sample"_a = nb::none(),
           "Check an array whose values come as flat pieces, in row-major and native byte order. "
           "A complex element has 2 parts.")
      .def(
          "pass_over",
          [](scan::ArrayScan& scan, const std::string& name, const std::string& why) {
            scan.pass_over({name}, why);
          },
          "name"_a, "why"_a, "List an array as not checked.");
}

}  // namespace whynan::bindings
