#include "rules/target/target_rules.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace whynan::rules {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

// A chain in which each node is named after its result: n0, n1 and so on.
TargetSurvey chain(const std::vector<std::string>& ops) {
  TargetSurvey survey{.target = "tflite", .title = "TFLite", .inputs = {"x"}, .outputs = {"x"}};
  for (const std::string& op : ops) {
    const std::string name = "n" + std::to_string(survey.nodes.size());
    survey.nodes.push_back({.name = name,
                            .op = op,
                            .inputs = survey.outputs,
                            .outputs = {name},
                            .is_heavy = op == "Conv"});
    survey.outputs = {name};
  }
  return survey;
}

ReportData without(TargetSurvey survey, const std::vector<std::string>& ops) {
  for (TargetNode& node : survey.nodes) {
    if (std::ranges::count(ops, node.op) > 0) node.support = Support::kMissing;
  }
  return judge_target(survey);
}

TEST(TargetRules, EachOpIsOneFindingWithAllItsNodes) {
  const ReportData report =
      without(chain({"Roll", "Conv", "Odd", "Roll", "Conv"}), {"Roll", "Odd"});
  ASSERT_EQ(report.findings.size(), 2);
  EXPECT_EQ(report.findings[0].message, "TFLite has no `Roll`, which 2 nodes use");
  EXPECT_EQ(report.findings[0].where.at(1).node, "n3");
  EXPECT_THAT(report.findings[0].fixes.at(0).text, HasSubstr("two slices"));
  EXPECT_THAT(report.findings[1].fixes.at(0).text, Not(HasSubstr("cut")));
}

TEST(TargetRules, OneCutRemovesAllThatIsLackingAtAnEnd) {
  const ReportData report =
      without(chain({"Cast", "Decode", "Conv", "Relu", "Boxes", "Sort", "Top"}),
              {"Decode", "Boxes", "Top"});
  ASSERT_EQ(report.findings.size(), 3);
  EXPECT_THAT(report.findings[0].fixes.at(0).text,
              HasSubstr("start the model at `n1`, and do the first 2 nodes"));
  EXPECT_THAT(report.findings[2].fixes.at(0).text,
              HasSubstr("end the model at `n3`, and do the last 3 nodes"));
}

TEST(TargetRules, ARefusalBehindAMissingOpCountsOnlyIfItsTypesAreKnown) {
  TargetSurvey survey = chain({"Odd", "Conv"});
  survey.nodes[1].support = Support::kRefused;
  EXPECT_EQ(without(survey, {"Odd"}).findings.size(), 1);
  EXPECT_EQ(judge_target(survey).findings.at(0).rule->id, "unsupported/op-form");
  survey.nodes[1].input_types = {"float64"};
  EXPECT_THAT(without(survey, {"Odd"}).findings.at(1).fixes.at(0).text, HasSubstr("float32"));
}

TEST(TargetRules, ARejectedModelIsNeverHealthy) {
  TargetSurvey survey = chain({"Conv"});
  EXPECT_EQ(verdict_of(judge_target(survey)), Verdict::kHealthy);
  survey.rejection = "opset 99 is too new";
  EXPECT_EQ(judge_target(survey).findings.at(0).rule->id, "unsupported/model-rejected");
}

}  // namespace
}  // namespace whynan::rules
