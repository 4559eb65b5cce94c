#pragma once

#include <string_view>
#include <vector>

namespace whynan::rules {

// What `whynan explain` prints.
struct RuleText {
  std::string_view id;       // KIND/name. Public: never change or drop one.
  std::string_view summary;  // One line, lower case, with no full stop.
  // Paragraphs, wrapped at 80 columns: what it means, how to confirm it, how to fix it.
  std::string_view explanation;
};

// The rules that an investigation of a bad step can report.
std::vector<RuleText> step_rule_texts();

// Those that a scan of files can, by what they look at.
std::vector<RuleText> sample_rule_texts();
std::vector<RuleText> record_rule_texts();
std::vector<RuleText> image_rule_texts();
std::vector<RuleText> array_rule_texts();
std::vector<RuleText> table_rule_texts();
std::vector<RuleText> config_rule_texts();
std::vector<RuleText> curve_rule_texts();
std::vector<RuleText> log_rule_texts();
std::vector<RuleText> checkpoint_rule_texts();

// Those of `whynan precision`.
std::vector<RuleText> precision_rule_texts();
std::vector<RuleText> target_rule_texts();

}  // namespace whynan::rules
