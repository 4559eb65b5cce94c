#pragma once

#include <nanobind/nanobind.h>

// Each function adds one part of `whynan._core`, and lives in the file of the same name.
namespace whynan::bindings {

namespace nb = nanobind;

void bind_stats(nb::module_& m);
void bind_report(nb::module_& m);
void bind_command(nb::module_& m);
void bind_check(nb::module_& m);
void bind_evidence(nb::module_& m);
void bind_investigation(nb::module_& m);
void bind_tape(nb::module_& m);
void bind_sites(nb::module_& m);
void bind_gate(nb::module_& m);
void bind_tables(nb::module_& m);
void bind_arrays(nb::module_& m);
void bind_precision(nb::module_& m);
void bind_targets(nb::module_& m);
void bind_capsule(nb::module_& m);
void bind_long_runs(nb::module_& m);

}  // namespace whynan::bindings
