#pragma once

#include "io/source.h"

namespace whynan::formats {

enum class Float8 { kE4M3, kE4M3Fnuz, kE5M2, kE5M2Fnuz };

// Gives each byte of `bytes` as a bfloat16, which holds all of their values exactly.
io::SourcePtr widened(io::SourcePtr bytes, Float8 format);

}  // namespace whynan::formats
