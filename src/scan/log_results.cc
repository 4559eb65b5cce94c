#include "scan/log_results.h"

#include <algorithm>
#include <utility>

namespace whynan::scan {

void keep_log(const Input& input, formats::LogRead read, Results& results) {
  results.items = read.items;
  if (read.damage) {
    // Training never reads its logs, so their damage causes nothing. A kill cuts one short.
    const bool is_cut = read.damage->kind == io::ReadError::Kind::kTruncated;
    results.skipped.push_back(
        {(is_cut ? "the end of " : "part of ") + input.name, read.damage->what(), !is_cut});
  }
  const bool has_loss = std::ranges::any_of(read.log.attempts, [](const Attempt& attempt) {
    return std::ranges::count(attempt.curves, Measure::kLoss, &Curve::measure) > 0;
  });
  const LogMessages& messages = read.log.messages;
  if (!has_loss && messages.errors.empty() && messages.device_checks.empty()) {
    results.skipped.push_back({input.name, "no loss and no error was found in it", input.is_named});
  }
  read.log.file = input.name;
  results.log = std::make_shared<const RunLog>(std::move(read.log));
}

}  // namespace whynan::scan
