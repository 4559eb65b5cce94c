#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include "formats/checkpoints/saved_visitor.h"

// A TensorFlow checkpoint: `P.index`, a sorted table of entries, and `P.data-00000-of-0000N`.
namespace whynan::formats {

bool starts_as_bundle_index(std::string_view head);
// The index that a file named as a data shard belongs to.
std::optional<std::filesystem::path> index_of_data_shard(const std::filesystem::path& shard);

// Returns whether the checkpoint is object-based, as TensorFlow 2 writes it. Throws `io::ReadError`
// for damage to the index.
bool visit_bundle(const std::filesystem::path& index, SavedVisitor& visitor);

}  // namespace whynan::formats
