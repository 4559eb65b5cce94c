#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace whynan {

// A line of a log, or one frame of a progress bar, without colour codes and without a rank prefix.
struct LogLine {
  std::string_view text{};
  std::int64_t number = 0;  // From 1.
  std::optional<std::int64_t> rank{};
  std::optional<std::int64_t> step{};  // The last one that the log has printed so far.
};

}  // namespace whynan
