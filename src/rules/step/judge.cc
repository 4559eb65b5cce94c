#include <array>

#include "rules/catalog.h"
#include "rules/step/context.h"
#include "rules/step/inquiry.h"
#include "rules/step/judge.h"

namespace whynan::rules {
namespace {

#define WHYNAN_ADDRESS(name) &(name),
constexpr std::array kCauses{WHYNAN_STEP_CAUSES(WHYNAN_ADDRESS)};
constexpr std::array kEffects{WHYNAN_STEP_EFFECTS(WHYNAN_ADDRESS)};

bool apply(const StepRule& rule, const Inquiry& inquiry, std::vector<Finding>& findings) {
  std::optional<Finding> finding = rule.check(inquiry);
  if (!finding) return false;
  finding->rule = &rule;
  add_context(inquiry, *finding);
  findings.push_back(std::move(*finding));
  return true;
}

}  // namespace

std::vector<Finding> judge(const Inquiry& inquiry) {
  std::vector<Finding> findings;
  for (const StepRule* rule : kCauses) {
    if (apply(*rule, inquiry, findings)) break;
  }
  for (const StepRule* rule : kEffects) apply(*rule, inquiry, findings);
  return findings;
}

}  // namespace whynan::rules
