#include "rules/data/defect.h"

namespace whynan::rules {

#define WHYNAN_SAMPLE_RULES(RULE) \
  RULE(kSwappedCorners)           \
  RULE(kEmptyBox)                 \
  RULE(kBoxOutsideImage)          \
  RULE(kWrongUnits)               \
  RULE(kNonFiniteBox)             \
  RULE(kClassOutOfRange)          \
  RULE(kUnknownClass)             \
  RULE(kUnequalLists)             \
  RULE(kDuplicateId)              \
  RULE(kUnknownImage)             \
  RULE(kMalformedLabel)           \
  RULE(kBadSegmentation)          \
  RULE(kRepeatedRow)              \
  RULE(kNothingToLearn)           \
  RULE(kMissingKey)               \
  RULE(kTooManyInstances)         \
  RULE(kWrongImageSize)           \
  RULE(kMissingImage)             \
  RULE(kCorruptImage)             \
  RULE(kUnsupportedImage)         \
  RULE(kMislabelledImage)         \
  RULE(kCorruptFile)              \
  RULE(kTruncatedFile)            \
  RULE(kMissingFile)

#define WHYNAN_DECLARE(name) extern const RuleText name;
WHYNAN_SAMPLE_RULES(WHYNAN_DECLARE)

std::vector<RuleText> sample_rule_texts() {
#define WHYNAN_LIST(name) name,
  return {WHYNAN_SAMPLE_RULES(WHYNAN_LIST)};
}

std::vector<Defect> defects_of(const Sample& sample, const Expectations& expected) {
  std::vector<Defect> defects;
  for (const auto check :
       {check_structure, check_image, check_boxes, check_classes, check_instances}) {
    check(sample, expected, defects);
  }
  return defects;
}

}  // namespace whynan::rules
