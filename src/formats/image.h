#pragma once

#include <filesystem>
#include <string_view>

#include "evidence/image.h"

namespace whynan::formats {

ImageFormat image_format_of(std::string_view head);
// "JPEG", "PNG".
std::string_view name_of(ImageFormat format);

// Reads the header and looks for the end marker; `is_deep` decodes every pixel too. Damage is part
// of the result. The second throws `io::ReadError` if the file cannot be opened.
Image inspect_image(std::string_view bytes, bool is_deep);
Image inspect_image_file(const std::filesystem::path& path, bool is_deep);
// Never decodes. The two above also do so when an image is small enough to be constant.
Image inspect_image_header(std::string_view bytes);

}  // namespace whynan::formats
