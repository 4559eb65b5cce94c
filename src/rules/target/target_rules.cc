#include "rules/target/target_rules.h"

#include <fmt/format.h>

#include <algorithm>
#include <span>

#include "base/text.h"
#include "rules/catalog.h"
#include "rules/target/cut.h"
#include "rules/target/equivalents.h"

namespace whynan::rules {
namespace {

constexpr std::size_t kMostPlaces = 50;
constexpr std::size_t kMostTensors = 6;

// The nodes that lack one op for one reason.
struct Gap {
  const TargetNode* first;
  std::vector<std::size_t> nodes;
};

std::vector<Gap> gaps_of(const TargetSurvey& survey) {
  // A node cannot be judged without the type and shape of its input.
  const std::vector<bool> may_be_fallout = follows_missing(survey);
  std::vector<Gap> gaps;
  for (std::size_t index = 0; index < survey.nodes.size(); ++index) {
    const TargetNode& node = survey.nodes[index];
    if (node.support == Support::kPresent) continue;
    if (node.support == Support::kRefused && may_be_fallout[index] && node.input_types.empty()) {
      continue;
    }
    const auto gap = std::ranges::find_if(gaps, [&](const Gap& other) {
      return other.first->op == node.op && other.first->domain == node.domain &&
             other.first->support == node.support && other.first->input_types == node.input_types;
    });
    if (gap == gaps.end()) {
      gaps.push_back({&node, {index}});
    } else {
      gap->nodes.push_back(index);
    }
  }
  return gaps;
}

std::string listed(std::span<const std::string> names) {
  const auto shown = names.first(std::min(names.size(), kMostTensors));
  const std::size_t hidden = names.size() - shown.size();
  return fmt::format("`{}`{}", fmt::join(shown, "`, `"),
                     hidden > 0 ? fmt::format(" and {} more", hidden) : "");
}

bool removes(const GraphCut& cut, const Gap& gap) {
  return !cut.tensors.empty() &&
         std::ranges::all_of(gap.nodes, [&](std::size_t index) { return cut.removes[index]; });
}

std::string last_resort(const TargetSurvey& survey, const TargetNode& node) {
  if (survey.target == "tflite") {
    return "add `tf.lite.OpsSet.SELECT_TF_OPS` to the converter's supported ops and link the Flex "
           "delegate, which runs many of TensorFlow's own kernels on the CPU; or register a "
           "custom op";
  }
  if (node.support == Support::kRefused) {
    return "export the model with other types or attributes at these nodes";
  }
  if (survey.target == "openvino") {
    return "write it with ops that OpenVINO has, or supply it with `Core.add_extension`";
  }
  return "write it with standard ops, or load a library that has it with "
         "`SessionOptions.register_custom_ops_library`";
}

void advise(Finding& finding, const TargetSurvey& survey, const Gap& gap, const GraphCut& head,
            const GraphCut& tail) {
  const TargetNode& node = *gap.first;
  const auto propose = [&](std::string text) { finding.fixes.push_back({std::move(text)}); };
  if (std::ranges::count(node.input_types, "float64") > 0) {
    propose("export the model in float32; a NumPy constant is the usual source of a float64");
  }
  if (removes(tail, gap)) {
    propose(fmt::format(
        "cut the graph before it: end the model at {}, and do the last {} in the application",
        listed(tail.tensors), counted(tail.nodes, "node")));
    finding.facts.emplace_back("cut_outputs", fmt::format("{}", fmt::join(tail.tensors, " ")));
  } else if (removes(head, gap)) {
    propose(fmt::format(
        "cut the graph after it: start the model at {}, and do the first {} in the application",
        listed(head.tensors), counted(head.nodes, "node")));
    finding.facts.emplace_back("cut_inputs", fmt::format("{}", fmt::join(head.tensors, " ")));
  }
  if (const std::string_view advice = equivalent_of(node); !advice.empty()) {
    propose(std::string(advice));
  }
  propose(last_resort(survey, node));
}

Finding describe(const TargetSurvey& survey, const Gap& gap) {
  const TargetNode& node = *gap.first;
  const bool is_missing = node.support == Support::kMissing;
  const auto count = static_cast<std::int64_t>(gap.nodes.size());
  std::string op = fmt::format("`{}`", node.op);
  if (!node.domain.empty()) op += fmt::format(" of the domain `{}`", node.domain);
  const std::string form = node.input_types.empty()
                               ? "in the form"
                               : fmt::format("for ({}),", fmt::join(node.input_types, ", "));
  const std::string users = counted(count, "node") + (count == 1 ? " uses" : " use");

  Finding finding{.rule = is_missing ? &kMissingOp : &kOpForm, .confidence = Confidence::kProven};
  finding.message = is_missing ? fmt::format("{} has no {}, which {}", survey.title, op, users)
                               : fmt::format("{} has no {} {} {} {}", survey.title, op, form,
                                             node.input_types.empty() ? "that" : "which", users);
  for (const std::size_t index : gap.nodes) {
    if (finding.where.size() == kMostPlaces) break;
    finding.where.push_back({.file = survey.file, .op = node.op, .node = survey.nodes[index].name});
  }
  if (!node.reason.empty()) finding.notes.push_back({"reason", node.reason});
  finding.facts.emplace_back("target", survey.target);
  finding.facts.emplace_back("count", count);
  return finding;
}

Finding rejected(const TargetSurvey& survey) {
  Finding finding{.rule = &kModelRejected,
                  .confidence = Confidence::kProven,
                  .message = fmt::format("{} does not accept the model", survey.title)};
  finding.where.push_back({.file = survey.file});
  finding.notes.push_back({"reason", survey.rejection});
  finding.facts.emplace_back("target", survey.target);
  return finding;
}

}  // namespace

ReportData judge_target(const TargetSurvey& survey) {
  ReportData report;
  const GraphCut head = cut_head(survey);
  const GraphCut tail = cut_tail(survey);
  for (const Gap& gap : gaps_of(survey)) {
    advise(report.findings.emplace_back(describe(survey, gap)), survey, gap, head, tail);
  }
  if (!report.findings.empty()) return report;
  if (survey.rejection.empty()) {
    report.remarks.push_back(
        {"target", fmt::format("{} accepts every op of the model", survey.title)});
  } else {
    report.findings.push_back(rejected(survey));
  }
  return report;
}

const Rule kMissingOp{
    .id = "unsupported/missing-op",
    .summary = "the deployment target has no such op",
    .explanation = R"(
The runtime or converter that is installed here was asked, and knows nothing of
this op. Its own error often names only the first such op; whynan lists each,
with its nodes. Another version, or a library of custom ops, may have it.

To confirm, load the model in the target.

To fix it, do one of these:
- Cut the graph, where the op belongs to the work before or after the network
  (decoding, box suppression), and do that work in the application. For a cut at
  the end, `--output NAME` checks the part that remains.
- Export the model again with an equivalent that the target has. A newer ONNX
  opset often has a standard op for what a toolbox exports as its own.
- Register a kernel for the op with the runtime.
)",
};

const Rule kOpForm{
    .id = "unsupported/op-form",
    .summary = "the target has the op, but not with these types, attributes or shapes",
    .explanation = R"(
The target knows this op, and refused these nodes. The finding quotes its
reason. Most often a type has no kernel: a float64 that came from NumPy, or an
integer or boolean where only floats are implemented.

To confirm, load the model in the target.

To fix it, cast the inputs to a type that the target has, usually float32, or
change the attribute that its reason names, and export the model again.
)",
};

const Rule kModelRejected{
    .id = "unsupported/model-rejected",
    .summary = "the target does not accept the model, and no single op is to blame",
    .explanation = R"(
The target failed to load or convert the model, and the failure could not be
traced to an op. The finding quotes its reason. The usual ones are an opset or
format version that is newer than the runtime, and a graph that is not valid.

To confirm, load the model in the target. For ONNX, `onnx.checker.check_model`
tells whether the graph is valid.

To fix it, upgrade the runtime, or export the model for an older opset.
)",
};

}  // namespace whynan::rules
