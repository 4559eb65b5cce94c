#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "capsule/capsule.h"

// A capsule is a safetensors file; docs/capsules.md gives the layout.
namespace whynan::capsule {

bool is_capsule(std::string_view head);

std::string bytes_of(const Capsule& capsule);

// Throws `io::ReadError`.
Capsule read(const std::filesystem::path& path);

}  // namespace whynan::capsule
