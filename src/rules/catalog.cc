#include "rules/catalog.h"

#include <algorithm>

#include "rules/error/no_step_seen.h"
#include "rules/error/script_crashed.h"

namespace whynan::rules {

std::vector<RuleText> catalog() {
  std::vector<RuleText> texts = step_rule_texts();
  texts.push_back(no_step_seen_text());
  texts.push_back(script_crashed_text());
  std::ranges::sort(texts, {}, &RuleText::id);
  return texts;
}

}  // namespace whynan::rules
