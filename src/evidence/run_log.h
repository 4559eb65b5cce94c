#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "evidence/curve.h"
#include "evidence/log_messages.h"

namespace whynan {

// A setting that a log prints, such as `--learning_rate=0.01`.
struct StatedNumber {
  double value = 0;
  std::int64_t line = 0;
};

// What one log, event file or table of metrics tells about a run.
struct RunLog {
  std::string file{};  // For the report.
  std::vector<Attempt> attempts{};
  // The text of records near the trouble and near the end, by tick.
  std::map<std::int64_t, std::string> texts{};
  std::int32_t first_epoch = 1;  // What this log calls the first epoch: 0 or 1.

  std::optional<StatedNumber> learning_rate{};
  std::optional<StatedNumber> batch_size{};
  std::optional<StatedNumber> seed{};
  bool mentions_float16 = false;

  LogMessages messages{};
};

}  // namespace whynan
