#pragma once

#include <string_view>

#include "evidence/checkpoint.h"
#include "io/plain_file.h"

// The graphs beside TensorFlow's checkpoints. Throws `io::ReadError`.
namespace whynan::formats {

// From the `P.meta` of TensorFlow 1.
UpdateOps read_update_ops(const io::PlainFile& meta);

bool starts_as_saved_model(std::string_view head);
// Whether the graph of a `saved_model.pb` has variables, which are stored beside it.
bool saved_model_has_variables(const io::PlainFile& file);

}  // namespace whynan::formats
