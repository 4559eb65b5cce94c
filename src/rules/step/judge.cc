#include <array>

#include "rules/rule.h"
#include "rules/rule_text.h"
#include "rules/step/context.h"
#include "rules/step/judge.h"

namespace whynan::rules {

// The first rule that applies names the cause. So a deeper cause stands before the op at which it
// shows: bad data before the weights that it ruined, and those before the overflow that follows.
#define WHYNAN_CAUSES(RULE)  \
  RULE(kUnreadableSample)    \
  RULE(kSampleNotLoaded)     \
  RULE(kUninitialisedMemory) \
  RULE(kResultDiffers)       \
  RULE(kMaskedBranch)        \
  RULE(kSampleDiffers)       \
  RULE(kChangedAfterLoading) \
  RULE(kChangesStoredSample) \
  RULE(kCollation)           \
  RULE(kNonFiniteOutput)     \
  RULE(kInvalidOutput)       \
  RULE(kFullyMaskedRow)      \
  RULE(kMaskedTarget)        \
  RULE(kMaskLeaks)           \
  RULE(kNonFiniteData)       \
  RULE(kAbsurdValue)         \
  RULE(kInvalidSetting)      \
  RULE(kNonFiniteOptimizer)  \
  RULE(kNonFiniteStatistics) \
  RULE(kLabelOutOfRange)     \
  RULE(kIndexOutOfRange)     \
  RULE(kNoAlignment)         \
  RULE(kDegenerateBatch)     \
  RULE(kNoElements)          \
  RULE(kLostEpsilon)         \
  RULE(kFrozenStatistics)    \
  RULE(kStaleStatistics)     \
  RULE(kCarriedState)        \
  RULE(kWeightsBlowUp)       \
  RULE(kNonFiniteWeights)    \
  RULE(kAbsurdWeights)       \
  RULE(kZeroCount)           \
  RULE(kSingularGradient)    \
  RULE(kRoundsToZero)        \
  RULE(kTooFewDigits)        \
  RULE(kLogOfZero)           \
  RULE(kDivisionByZero)      \
  RULE(kNegativeArgument)    \
  RULE(kOutsideDomain)       \
  RULE(kTooLarge)            \
  RULE(kUnexplained)

#define WHYNAN_DECLARE(name) extern const Rule name;
WHYNAN_CAUSES(WHYNAN_DECLARE)
extern const Rule kPoisonedStatistics;

namespace {

#define WHYNAN_ADDRESS(name) &(name),
constexpr std::array kCauses{WHYNAN_CAUSES(WHYNAN_ADDRESS)};

bool apply(const Rule& rule, const Inquiry& inquiry, std::vector<Finding>& findings) {
  std::optional<Finding> finding = rule.check(inquiry);
  if (!finding) return false;
  finding->rule = rule.text.id;
  add_context(inquiry, *finding);
  findings.push_back(std::move(*finding));
  return true;
}

}  // namespace

std::vector<Finding> judge(const Inquiry& inquiry) {
  std::vector<Finding> findings;
  for (const Rule* rule : kCauses) {
    if (apply(*rule, inquiry, findings)) break;
  }
  apply(kPoisonedStatistics, inquiry, findings);
  return findings;
}

std::vector<RuleText> step_rule_texts() {
  std::vector<RuleText> texts{kPoisonedStatistics.text};
  for (const Rule* rule : kCauses) texts.push_back(rule->text);
  return texts;
}

}  // namespace whynan::rules
