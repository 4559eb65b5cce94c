#pragma once

#include <vector>

#include "evidence/checkpoint.h"
#include "rules/checkpoint/review.h"

namespace whynan::rules {

// The files that a run saved at one time: shards, or a model and its optimizer.
struct Save {
  SavePoint point{};
  std::vector<const Checkpoint*> files{};

  bool is_damaged() const;
  bool has_weights() const;
};

// The saves of one run, from the earliest to the latest.
using SaveSeries = std::vector<Save>;

// Goes by stored steps and by the numbers in names, never by times or by the order of text.
std::vector<SaveSeries> sort_into_series(const std::vector<const Checkpoint*>& checkpoints);

}  // namespace whynan::rules
