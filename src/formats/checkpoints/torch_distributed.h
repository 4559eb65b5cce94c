#pragma once

#include <filesystem>

#include "formats/checkpoints/saved_visitor.h"

namespace whynan::formats {

// The file that every folder of `torch.distributed.checkpoint` has. Its index is hidden.
inline constexpr const char* kFirstDistributedShard = "__0_0.distcp";

// Each rank's part of a tensor comes as a tensor of its own. Throws `io::ReadError`.
void visit_torch_distributed(const std::filesystem::path& folder, SavedVisitor& visitor);

}  // namespace whynan::formats
