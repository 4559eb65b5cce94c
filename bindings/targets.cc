#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "record.h"
#include "rules/target/target_rules.h"

namespace whynan::bindings {

void bind_targets(nb::module_& m) {
  nb::enum_<Support>(m, "Support")
      .value("PRESENT", Support::kPresent)
      .value("MISSING", Support::kMissing)
      .value("REFUSED", Support::kRefused);
  bind_record<TargetNode>(m, "TargetNode")
      .def_rw("name", &TargetNode::name)
      .def_rw("op", &TargetNode::op)
      .def_rw("domain", &TargetNode::domain)
      .def_rw("inputs", &TargetNode::inputs)
      .def_rw("outputs", &TargetNode::outputs)
      .def_rw("is_heavy", &TargetNode::is_heavy)
      .def_rw("support", &TargetNode::support)
      .def_rw("reason", &TargetNode::reason)
      .def_rw("input_types", &TargetNode::input_types);
  bind_record<TargetSurvey>(m, "TargetSurvey")
      .def_rw("file", &TargetSurvey::file)
      .def_rw("target", &TargetSurvey::target)
      .def_rw("title", &TargetSurvey::title)
      .def_rw("inputs", &TargetSurvey::inputs)
      .def_rw("outputs", &TargetSurvey::outputs)
      .def_rw("nodes", &TargetSurvey::nodes)
      .def_rw("rejection", &TargetSurvey::rejection);
  m.def("judge_target", &rules::judge_target, nb::arg("survey"));
}

}  // namespace whynan::bindings
