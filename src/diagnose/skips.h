#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "diagnose/causes.h"
#include "finding/report.h"

namespace whynan::diagnose {

// The bad steps of a run under `--on-nan skip`, as one finding for each cause.
class SkipLog {
 public:
  // `diagnosis` has no finding if the step was not traced. False when skipping cannot help.
  bool add(const ReportData& diagnosis, std::int64_t step, Damage damage);
  // Also for a step that failed on another rank only.
  void count_dropped_step(std::int64_t step);
  void count_good_step();

  // A run that has ended without one good step was not saved by skipping.
  ReportData report(bool has_ended) const;

 private:
  std::optional<std::string> reason_to_stop(const Finding& finding, Damage damage) const;
  void stop_at(Finding finding, const std::string& reason);

  std::vector<Finding> groups_;
  std::vector<std::int64_t> steps_;
  ReportData first_;  // For its capsule and remarks.
  std::int64_t streak_ = 0;
  bool has_good_step_ = false;
  bool is_streak_due_to_data_ = false;
};

// Whether training went on after this failure.
bool was_survived(const Finding& finding);
// How many failures it stands for.
std::int64_t times_of(const Finding& finding);

// Adds `other` to `group` if both were survived and have the same cause, and says whether it did.
bool join_group(Finding& group, const Finding& other);

}  // namespace whynan::diagnose
