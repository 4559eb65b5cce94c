#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace whynan::io {

struct Matches {
  std::vector<std::filesystem::path> found;    // Sorted.
  std::vector<std::filesystem::path> missing;  // Shards that the others' names call for.
};

// What exists for a plain path, a glob, or `name@N` (`name-00000-of-0000N` and its siblings).
Matches expand(const std::string& pattern);

// The files below `folder`, sorted, without hidden ones. Links are followed, but not in circles.
std::vector<std::filesystem::path> walk(
    const std::filesystem::path& folder,
    const std::function<void(const std::filesystem::path&, const std::string& why)>& on_error);

// How a report names a path: relative if it is below the working folder.
std::string shown(const std::filesystem::path& path);

}  // namespace whynan::io
