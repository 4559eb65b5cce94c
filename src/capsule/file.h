#pragma once

#include <filesystem>
#include <string_view>

#include "capsule/capsule.h"

// A capsule is a safetensors file; docs/capsules.md gives the layout.
namespace whynan::capsule {

bool is_capsule(std::string_view head);

// All of the file or none of it appears, in place of any that is there. Throws `io::WriteError`.
void write(const Capsule& capsule, const std::filesystem::path& path);

// Throws `io::ReadError`.
Capsule read(const std::filesystem::path& path);

}  // namespace whynan::capsule
