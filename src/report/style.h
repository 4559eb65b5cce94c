#pragma once

#include <string>
#include <string_view>

namespace whynan::report {

inline constexpr int kColumns = 100;

// The values are ANSI colour codes.
enum class Tint { kRed = 31, kGreen = 32, kYellow = 33, kBlue = 34, kPlain = 39 };

struct Style {
  bool colour = false;

  // Bold and tinted, or unchanged without colour.
  std::string paint(Tint tint, std::string_view text) const {
    if (!colour) return std::string(text);
    return "\x1b[1;" + std::to_string(static_cast<int>(tint)) + "m" + std::string(text) + "\x1b[0m";
  }
};

}  // namespace whynan::report
