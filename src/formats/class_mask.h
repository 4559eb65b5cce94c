#pragma once

#include <optional>
#include <string_view>

#include "evidence/class_mask.h"
#include "evidence/image.h"

namespace whynan::formats {

// `image` holds what the header said, and gets any damage. None if it cannot be decoded.
std::optional<ClassMask> read_class_mask(std::string_view bytes, Image& image);

}  // namespace whynan::formats
