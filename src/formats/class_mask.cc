#include "formats/class_mask.h"

#include <vector>

#include "formats/pixels.h"

namespace whynan::formats {

std::optional<ClassMask> read_class_mask(std::string_view bytes, Image& image) {
  ClassMask mask{.is_lossy = image.format == ImageFormat::kJpeg};
  std::vector<std::int64_t> counts(256);
  const auto count = [&](std::span<const std::uint16_t> values, std::size_t bands) {
    for (std::size_t i = 0; i < values.size(); i += bands) {
      const std::uint16_t value = values[i];
      if (bands >= 3 && (values[i + 1] != value || values[i + 2] != value)) {
        mask.is_in_colour = true;
      }
      if (value >= counts.size()) counts.resize(1 << 16);
      ++counts[value];
    }
    return true;
  };
  if (!decode_pixels(bytes, image, count)) return {};
  for (std::int64_t value = 0; value < std::ssize(counts) && !mask.is_in_colour; ++value) {
    if (counts[value] > 0) mask.pixels[value] = counts[value];
  }
  return mask;
}

}  // namespace whynan::formats
