#include "rules/data/mask_values.h"
#include "rules/data/pixels.h"
#include "rules/rule_text.h"

namespace whynan::rules {

std::vector<RuleText> image_rule_texts() {
  return {kConstantImage, kDamagedPixels, kMaskValueOutOfRange,
          kAmbiguousMask, kMissingMask,   kWrongMaskSize};
}

}  // namespace whynan::rules
