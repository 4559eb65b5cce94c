#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

// Numbers and paths that a checkpoint states about itself.
namespace whynan::formats {

// The first 8 bytes at most, as a little-endian number.
std::uint64_t little_endian(std::string_view bytes);

// `name`, which a file in `folder` gives, as a path. Empty if its text leads out of the folder.
std::filesystem::path path_within(const std::filesystem::path& folder, const std::string& name);

}  // namespace whynan::formats
