#pragma once

#include <filesystem>
#include <string>
#include <vector>

// The files around a checkpoint.
namespace whynan::scan {

// What else to read when the user names `path`: the shards of an index, or the index of a
// TensorFlow prefix or data file.
std::vector<std::filesystem::path> rest_of_checkpoint(const std::filesystem::path& path);

// The shards that a name such as `model-00001-of-00003.safetensors` calls for, and are not there.
std::vector<std::filesystem::path> missing_siblings_of(const std::filesystem::path& shard);

// The name of the `config.json` beside `weights`, if it asks for float16; or else empty.
std::string half_config_beside(const std::filesystem::path& weights);

}  // namespace whynan::scan
