#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "finding/report.h"
#include "whynan/stats.h"

// A failure that can be run again without the program or the data that made it.
namespace whynan::capsule {

// The most bytes of tensors that one capsule holds.
inline constexpr std::uint64_t kSizeCap = std::uint64_t{256} << 20;

struct SavedTensor {
  DType dtype = DType::kF32;
  std::vector<std::int64_t> shape{};
  std::string bytes{};  // Row-major.
};

// What an op gave, in the failing step or in a replay.
struct OpResult {
  std::vector<Stats> outputs{};
  std::string error{};  // What it raised, in place of outputs.

  bool is_bad() const;
};

struct SavedOp {
  std::string name{};       // As its framework looks it up: "aten.log.default".
  std::string arguments{};  // JSON, which only the framework's adapter reads.
  std::string title{};      // For people: "log".
  std::string place{};      // "train.py:42".
  // The names by which later arguments refer to its outputs.
  std::vector<std::string> outputs{};
  OpResult result{};
  bool is_origin = false;  // The bad values began here, or entered the step here.
};

struct Capsule {
  ReportData report{};
  std::string framework{};
  std::map<std::string, std::string> environment{};
  std::vector<SavedOp> ops{};  // In the order in which they ran.
  std::map<std::string, SavedTensor> tensors{};
};

}  // namespace whynan::capsule
