#include "cli/check.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "scan/scan.h"
#include "scanning.h"

namespace whynan::bindings {
namespace {

using namespace nb::literals;

struct LentReader {
  std::string format;
  std::string items;
  std::string magic;  // How its files begin. Empty if the core's reader of this format tells.
  nb::object scan;
};

// `lent` must outlive the result, which is copied and used without the GIL.
std::vector<scan::Reader> readers_for(const std::vector<LentReader>& lent) {
  std::vector<scan::Reader> readers;
  for (const LentReader& each : lent) {
    std::function<bool(const scan::Input&)> recognises = [&each](const scan::Input& input) {
      return input.compression == io::Compression::kNone && input.head.starts_with(each.magic);
    };
    for (const scan::Reader& own : scan::checkpoint_readers()) {
      if (each.magic.empty() && own.format == each.format) recognises = own.recognises;
    }
    const auto scan = [&each](const scan::Input& input, scan::Results& results) {
      const nb::gil_scoped_acquire gil;
      try {
        each.scan(Scanning{input, results});
      } catch (const nb::python_error& error) {
        using Kind = io::ReadError::Kind;
        // Python's readers raise this one for a damaged file, and others when they cannot tell.
        const bool is_damaged = error.matches(PyExc_EOFError) || error.matches(PyExc_ValueError);
        throw io::ReadError(is_damaged ? Kind::kCorrupt : Kind::kUnchecked,
                            nb::str(error.value()).c_str());
      }
    };
    readers.push_back({each.format, each.items, recognises, scan});
  }
  return readers;
}

void raise_if_interrupted() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

ReportData check_paths(const std::vector<nb::bytes>& words, bool is_deep, int jobs,
                       const std::vector<LentReader>& lent) {
  std::vector<std::string> paths;
  paths.reserve(words.size());
  for (const nb::bytes& word : words) paths.emplace_back(word.c_str(), word.size());
  const nb::gil_scoped_release no_gil;
  const auto on_progress = [](std::int64_t, std::int64_t) { raise_if_interrupted(); };
  return scan::report_of(*scan::run(paths, {is_deep, jobs, readers_for(lent), on_progress}));
}

int run_check(const cli::Check& command, const std::vector<LentReader>& lent) {
  const nb::gil_scoped_release no_gil;
  return cli::check(command, readers_for(lent), raise_if_interrupted);
}

}  // namespace

void bind_check(nb::module_& m) {
  nb::class_<Scanning>(m, "Scanning").def_prop_ro("path", [](const Scanning& scanning) {
    return nb::steal<nb::str>(PyUnicode_DecodeFSDefault(scanning.input.path.c_str()));
  });
  nb::class_<LentReader>(m, "LentReader")
      .def(
          "__init__",
          [](LentReader* self, std::string format, std::string items, const nb::bytes& magic,
             nb::object scan) {
            new (self) LentReader{std::move(format),
                                  std::move(items),
                                  {magic.c_str(), magic.size()},
                                  std::move(scan)};
          },
          "format"_a, "items"_a, "magic"_a, "scan"_a);
  m.def("check_paths", check_paths, "paths"_a, "deep"_a, "jobs"_a, "lent"_a);
  m.def("run_check", run_check, "command"_a, "lent"_a);
}

}  // namespace whynan::bindings
