#pragma once

#include <nanobind/nanobind.h>

#include <filesystem>
#include <string_view>

#include "output/output.h"
#include "report/text.h"

// Python's callers deal with a file that the core cannot read or write as with any other.
namespace whynan::bindings {

[[noreturn]] inline void raise_os_error(std::string_view message) {
  PyErr_SetString(PyExc_OSError, report::valid_utf8(message).c_str());
  throw nanobind::python_error();
}

template <typename Action>
void writing(output::Kind kind, const std::filesystem::path& target, const Action& action) {
  try {
    action();
  } catch (const io::WriteError& error) {
    raise_os_error(output::refusal(kind, target, error.what()));
  }
}

}  // namespace whynan::bindings
