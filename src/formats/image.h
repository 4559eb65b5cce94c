#pragma once

#include <array>
#include <filesystem>
#include <string>
#include <string_view>

#include "evidence/image.h"

namespace whynan::formats {

ImageFormat image_format_of(std::string_view head);

// Those that training code reads, in lower case, the commonest first.
inline constexpr auto kImageExtensions = std::to_array<std::string_view>(
    {".jpg",  ".png",  ".jpeg", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".avif",
     ".heic", ".heif", ".jfif", ".jpe", ".mpo",  ".jp2", ".j2k",  ".jxl", ".dng",
     ".ppm",  ".pgm",  ".pbm",  ".pnm", ".pfm",  ".tga", ".exr",  ".hdr", ".dcm"});

// Only a hint: formats are told by content.
bool is_named_like_an_image(const std::filesystem::path& path);
// The format that the name claims, as a record would state it. Empty if it is none that is read.
std::string claimed_format(const std::filesystem::path& path);

// Reads the header and looks for the end marker; `is_deep` decodes every pixel too. Damage is part
// of the result. The second throws `io::ReadError` if the file cannot be opened.
Image inspect_image(std::string_view bytes, bool is_deep);
Image inspect_image_file(const std::filesystem::path& path, bool is_deep);
// Never decodes. The two above also do so when an image is small enough to be constant.
Image inspect_image_header(std::string_view bytes);

}  // namespace whynan::formats
