#include "rules/data/compressed_records.h"
#include "rules/data/features.h"
#include "rules/rule_text.h"

namespace whynan::rules {

std::vector<RuleText> record_rule_texts() {
  return {kCompressedRecords, kNonFiniteFeature, kAbsurdFeature};
}

}  // namespace whynan::rules
