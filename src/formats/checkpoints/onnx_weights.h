#pragma once

#include <filesystem>
#include <string_view>

#include "formats/checkpoints/saved_visitor.h"

namespace whynan::formats {

bool starts_as_onnx(std::string_view head);

// Visits the floating-point initializers and constants of a model, those of subgraphs too. Names
// may mean nothing, so a tensor's role is that of the input it feeds. External data is read only
// from within the model's folder. Throws `io::ReadError`.
void visit_onnx(const std::filesystem::path& model, SavedVisitor& visitor);

}  // namespace whynan::formats
