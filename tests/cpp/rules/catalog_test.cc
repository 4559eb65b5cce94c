#include "rules/catalog.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <set>
#include <string>

namespace whynan::rules {
namespace {

using ::testing::MatchesRegex;

constexpr const char* kRuleId =
    "(input|label|file|limit|transform|domain|gradient|empty|overflow|underflow|rounding|"
    "divergence|norm|weights|config|unsupported|mismatch|flaky|error)/[a-z0-9]+(-[a-z0-9]+)*";

TEST(Catalog, EveryRuleHasItsOwnIdOfAKnownKind) {
  std::set<std::string_view> ids;
  for (const RuleText& text : catalog()) {
    EXPECT_THAT(std::string(text.id), MatchesRegex(kRuleId));
    EXPECT_TRUE(ids.insert(text.id).second) << text.id << " is listed twice";
  }
  EXPECT_TRUE(ids.contains("error/script-crashed"));
  for (const RuleText& text : step_rule_texts()) EXPECT_TRUE(ids.contains(text.id)) << text.id;
}

TEST(Catalog, EveryRuleHasAOneLineSummaryAndAnExplanation) {
  for (const RuleText& text : catalog()) {
    SCOPED_TRACE(text.id);
    EXPECT_THAT(std::string(text.summary), MatchesRegex("[^\n]*[^.\n]"));
    EXPECT_GT(text.explanation.size(), text.summary.size());
  }
}

}  // namespace
}  // namespace whynan::rules
