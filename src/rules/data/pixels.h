#pragma once

#include <optional>

#include "evidence/image.h"
#include "finding/finding.h"
#include "rules/rule_text.h"

namespace whynan::rules {

extern const RuleText kConstantImage;
extern const RuleText kDamagedPixels;

// For what only decoding shows, in an image that can be decoded.
std::optional<Finding> check_pixels(const Image& image, const Place& place);

}  // namespace whynan::rules
