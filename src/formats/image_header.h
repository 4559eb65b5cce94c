#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "evidence/image.h"

namespace whynan::formats {

// Random access, so that the header of a large file costs little.
struct ImageBytes {
  std::uint64_t size = 0;
  // Asked only for bytes that are there.
  std::function<std::string(std::uint64_t offset, std::size_t count)> read;
};

// Fills in what the structure of an image in `image.format` tells, without decoding any pixel.
void read_image_header(const ImageBytes& bytes, Image& image);

}  // namespace whynan::formats
