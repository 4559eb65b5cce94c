#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

#include "evidence/image.h"

namespace whynan::formats {

// Some pixels, as stored: palette indices and not colours. Alpha is left out. Returns whether to go
// on. The runs of an interlaced image come in no useful order.
using PixelVisitor = std::function<bool(std::span<const std::uint16_t> values, std::size_t bands)>;

bool can_decode(ImageFormat format);

// `image` holds what the header said, and gets any damage. Returns whether all pixels were seen.
bool decode_pixels(std::string_view bytes, Image& image, const PixelVisitor& visit);

}  // namespace whynan::formats
