#pragma once

#include <string>

namespace whynan {

// A span of the user's code. An empty `file` is unknown.
struct Source {
  std::string file{};
  int line = 0;
  std::string text{};  // The whole line.
  // The bytes of `text` that the expression covers; both 0 when unknown.
  int begin = 0;
  int end = 0;

  bool operator==(const Source&) const = default;
};

}  // namespace whynan
