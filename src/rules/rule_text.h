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

}  // namespace whynan::rules
