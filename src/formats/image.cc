#include "formats/image.h"

namespace whynan::formats {

ImageFormat image_format_of(std::string_view) { return ImageFormat::kUnknown; }
std::string_view name_of(ImageFormat) { return ""; }
Image inspect_image(std::string_view, bool) { return {.format = ImageFormat::kJpeg, .bytes = 1}; }
Image inspect_image_file(const std::filesystem::path&, bool) { return inspect_image("", false); }

}  // namespace whynan::formats
