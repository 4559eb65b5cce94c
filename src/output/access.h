#pragma once

#include <filesystem>
#include <optional>
#include <vector>

namespace whynan::output {

// The files and folders that an output was made from.
using Sources = std::optional<std::vector<std::filesystem::path>>;
inline constexpr std::nullopt_t kUnknownSources = std::nullopt;

// The permissions that a file made in `folder` must not have, if nobody is to read it who cannot
// read all of `sources`. A source that cannot be judged, such as a URL, is the owner's alone.
std::filesystem::perms denied_permissions(const Sources& sources,
                                          const std::filesystem::path& folder);

}  // namespace whynan::output
