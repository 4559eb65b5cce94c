#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "diagnose/post_mortem.h"
#include "rules/checkpoint/review.h"
#include "rules/curves/verdict.h"

// What a log tells only together with a config, the data or the checkpoints.
namespace whynan::diagnose {

// A number that the log prints as a setting, or else that the config has.
std::optional<double> setting_of(const RunLog& log, std::string_view name,
                                 const Setting* in_config);

struct RecordSpan {
  std::string file{};  // Empty if the data was not given.
  std::int64_t first = 0;
  std::int64_t last = 0;

  bool holds(const Place& place) const;
};

// The records that were being read when an unshuffled run failed.
struct FailingRecords {
  std::vector<RecordSpan> spans{};
  // With a batch more on each side: a bad gradient shows in the loss one step later, and a sparse
  // log does not tell whether it counts from 0.
  std::vector<RecordSpan> nearby{};
  std::string reasoning{};
};

std::optional<FailingRecords> failing_records(const rules::CurveVerdict& verdict,
                                              const rules::RunConfig& config,
                                              const std::vector<DataExtent>& data);

// Adds the rate to try to the finding of an explosion.
void suggest_rate(const rules::RunConfig& config, rules::CurveVerdict& verdict);

// Whether the first bad checkpoint was saved after the trouble began, and so only shows it.
bool is_saved_after(const rules::CurveVerdict& verdict, const rules::SavePoint& point);
// Where to resume, from the checkpoints if there are any, and else from the saves in the log.
std::optional<std::string> resume_advice(const rules::CurveVerdict& verdict,
                                         const rules::CheckpointReview& review);

}  // namespace whynan::diagnose
