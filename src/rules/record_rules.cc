#include "rules/file/compressed_records.h"
#include "rules/input/features.h"
#include "rules/rule_text.h"

namespace whynan::rules {

std::vector<RuleText> record_rule_texts() {
  return {kCompressedRecords, kNonFiniteFeature, kAbsurdFeature};
}

}  // namespace whynan::rules
