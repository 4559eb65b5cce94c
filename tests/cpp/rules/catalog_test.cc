#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <set>
#include <string>

#include "report/json.h"
#include "rules/catalog.h"

namespace whynan::rules {
namespace {

using ::testing::MatchesRegex;

constexpr const char* kRuleId =
    "(input|label|file|limit|transform|domain|gradient|empty|overflow|underflow|rounding|"
    "divergence|norm|weights|config|unsupported|mismatch|flaky|error)/[a-z0-9]+(-[a-z0-9]+)*";

TEST(Catalog, EveryRuleHasItsOwnIdOfAKnownKind) {
  std::set<std::string_view> ids;
  for (const Rule* rule : catalog()) {
    EXPECT_THAT(std::string(rule->id), MatchesRegex(kRuleId));
    EXPECT_TRUE(ids.insert(rule->id).second) << rule->id << " is listed twice";
  }
  EXPECT_TRUE(ids.contains("error/script-crashed"));
}

TEST(Catalog, EveryRuleHasAOneLineSummaryAndAnExplanation) {
  for (const Rule* rule : catalog()) {
    SCOPED_TRACE(rule->id);
    EXPECT_THAT(std::string(rule->summary), MatchesRegex("[^\n]*[^.\n]"));
    EXPECT_GT(rule->explanation.size(), rule->summary.size());
  }
}

TEST(Catalog, AStoredFindingKeepsItsIdAndGetsTheTraitsThatAreKnown) {
  const auto stored = [](const Rule& rule) {
    return report::from_json(report::to_json({.findings = {{.rule = &rule}}}), rule_with_id);
  };
  for (const Rule* rule : catalog()) EXPECT_EQ(stored(*rule).findings.at(0).rule, rule) << rule->id;

  const Rule* later = stored({.id = "input/absurd-novelty"}).findings.at(0).rule;
  EXPECT_EQ(later->id, "input/absurd-novelty");
  EXPECT_EQ(later, rule_with_id("input/absurd-novelty"));
  EXPECT_FALSE(later->lies_in_data() || later->can_give_nan || later->can_explode);
}

TEST(Catalog, TheVerdictFollowsTheTraitsAndNotTheId) {
  const Rule undone{.id = "domain/a", .leaves_job_undone = true};
  const Rule numeric{.id = "error/a"};
  EXPECT_EQ(verdict_of({.findings = {{.rule = &undone}}}), Verdict::kIncomplete);
  EXPECT_EQ(verdict_of({.findings = {{.rule = &numeric}}}), Verdict::kFailing);
}

}  // namespace
}  // namespace whynan::rules
