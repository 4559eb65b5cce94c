#pragma once

#include <optional>

#include "evidence/image.h"
#include "finding/finding.h"

namespace whynan::rules {

// For what only decoding shows, in an image that can be decoded.
std::optional<Finding> check_pixels(const Image& image, const Place& place);

}  // namespace whynan::rules
