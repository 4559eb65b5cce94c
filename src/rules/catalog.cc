#include "rules/catalog.h"

#include <algorithm>

#include "rules/step/differs_on_replay.h"
#include "rules/step/no_step_seen.h"
#include "rules/step/script_crashed.h"

namespace whynan::rules {

std::vector<RuleText> catalog() {
  std::vector<RuleText> texts;
  for (const auto family :
       {step_rule_texts, sample_rule_texts, record_rule_texts, image_rule_texts, array_rule_texts,
        table_rule_texts, config_rule_texts, curve_rule_texts, log_rule_texts,
        checkpoint_rule_texts, precision_rule_texts, target_rule_texts}) {
    std::ranges::copy(family(), std::back_inserter(texts));
  }
  texts.push_back(no_step_seen_text());
  texts.push_back(script_crashed_text());
  texts.push_back(differs_on_replay_text());
  std::ranges::sort(texts, {}, &RuleText::id);
  return texts;
}

}  // namespace whynan::rules
