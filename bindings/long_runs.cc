#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <vector>

#include "bindings.h"
#include "diagnose/annotate.h"
#include "diagnose/causes.h"
#include "diagnose/skips.h"
#include "diagnose/spread.h"
#include "io/isolation.h"
#include "report/finding_text.h"
#include "rules/step/still_growing.h"

namespace whynan::bindings {
namespace {

using namespace nb::literals;

std::optional<ReportData> warn_of_growth(const History& history) {
  const auto warning = rules::still_growing(history);
  if (!warning) return std::nullopt;
  return ReportData{.findings = {*warning}};
}

nb::str findings_text(const ReportData& report) {
  std::string text;
  for (const Finding& finding : report.findings) {
    text += report::finding_text(finding, report::Style{false});
  }
  return nb::str(text.data(), text.size());
}

}  // namespace

void bind_long_runs(nb::module_& m) {
  using diagnose::CauseLog;
  using diagnose::Damage;
  using diagnose::SkipLog;
  nb::enum_<Damage>(m, "Damage")
      .value("STEP", Damage::kStep)
      .value("EVALUATION", Damage::kEvaluation)
      .value("LASTING", Damage::kLasting);
  nb::class_<CauseLog>(m, "CauseLog")
      .def(nb::init<>())
      .def("add", &CauseLog::add, "diagnosis"_a, "step"_a, "damage"_a.none())
      .def("report", &CauseLog::report, nb::rv_policy::copy);
  nb::class_<SkipLog>(m, "SkipLog")
      .def(nb::init<>())
      .def("add", &SkipLog::add, "diagnosis"_a, "step"_a, "damage"_a)
      .def("count_dropped_step", &SkipLog::count_dropped_step, "step"_a)
      .def("count_good_step", &SkipLog::count_good_step)
      .def("report", &SkipLog::report, nb::kw_only(), "has_ended"_a);
  m.def("mark_as_received", &diagnose::mark_as_received, "diagnosis"_a);
  m.def("add_optimizer_count", &diagnose::add_optimizer_count, "diagnosis"_a, "step"_a, "count"_a);
  m.def("warn_of_growth", &warn_of_growth, "history"_a);
  m.def(
      "isolate_this_process", [](const std::vector<int>& kept) { io::isolate_this_process(kept); },
      "kept"_a);
  m.def("findings_text", &findings_text, "report"_a);
}

}  // namespace whynan::bindings
