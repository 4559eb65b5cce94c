#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace whynan::testing {

// A grey JPEG of 64x48, full of detail unless it is flat.
std::string jpeg_picture(bool is_flat = false);

struct PngStyle {
  std::uint8_t depth = 8;  // 8 or 16.
  bool has_palette = false;
  bool is_interlaced = false;
};

// A PNG of one band and 64x48, which repeats `values`.
std::string png_picture(const std::vector<std::uint16_t>& values, PngStyle style = {});

}  // namespace whynan::testing
