#include "cli/command.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace whynan::bindings {
namespace {

// Arguments cross as bytes, since they need not be UTF-8.
nb::bytes to_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

cli::Command parse_command(const std::vector<nb::bytes>& words) {
  std::vector<std::string> arguments;
  arguments.reserve(words.size());
  for (const nb::bytes& word : words) arguments.emplace_back(word.c_str(), word.size());
  return cli::parse(arguments);
}

std::vector<nb::bytes> arguments_of(const cli::Run& run) {
  std::vector<nb::bytes> words;
  words.reserve(run.arguments.size());
  for (const std::string& argument : run.arguments) words.push_back(to_bytes(argument));
  return words;
}

}  // namespace

void bind_command(nb::module_& m) {
  using namespace nb::literals;

  nb::class_<cli::Reply>(m, "Reply")
      .def_ro("text", &cli::Reply::text)
      .def_ro("status", &cli::Reply::status);

  nb::enum_<cli::Target>(m, "Target")
      .value("SCRIPT", cli::Target::kScript)
      .value("MODULE", cli::Target::kModule)
      .value("COMMAND", cli::Target::kCommand);

  nb::class_<cli::Run>(m, "Run")
      .def_ro("target", &cli::Run::target)
      .def_prop_ro("arguments", &arguments_of)
      .def_prop_ro("json_path", [](const cli::Run& run) { return to_bytes(run.json_path); });

  const nb::class_<cli::Check> check(m, "Check");

  m.def("parse_command", &parse_command, "arguments"_a);
  m.def("refusal", &cli::refusal, "problem"_a, "hint"_a);
  m.def("version", &cli::version);
}

}  // namespace whynan::bindings
