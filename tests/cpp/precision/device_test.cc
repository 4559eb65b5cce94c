#include <gtest/gtest.h>

#include "precision/rules/findings.h"

namespace whynan::rules {
namespace {

// A device whose one output is off by `error`, and which shows no other tensor.
ReportData report_on_output(double error) {
  const DeviceOutput output{.tensor = "y",
                            .difference = {.count = 1, .unequal = 1, .scale = 1, .largest = error}};
  return join(judge_device({.device = "npu", .outputs = {output}}, {}), {});
}

TEST(Device, AWrongOutputThatNoNodeExplainsIsASymptom) {
  const ReportData report = report_on_output(0.5);
  ASSERT_EQ(report.findings.size(), 1U);
  EXPECT_EQ(report.findings[0].rule->id, "mismatch/output-differs");
  EXPECT_EQ(report.findings[0].role, Role::kSymptom);
  EXPECT_EQ(report.findings[0].where.at(0).tensor, "y");
  EXPECT_TRUE(report_on_output(1e-4).findings.empty());
}

}  // namespace
}  // namespace whynan::rules
