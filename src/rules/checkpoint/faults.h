#pragma once

#include <vector>

#include "evidence/checkpoint.h"
#include "finding/finding.h"

// What one checkpoint shows by itself.
namespace whynan::rules {

// In the order in which they are reported. The first five spoil the training that follows.
enum class FaultSort {
  kNonFiniteWeights,
  kAbsurdWeights,
  kOptimizerState,
  kNonFiniteStatistics,
  kInvalidVariance,
  kNeverUpdated,
  kBeyondHalf,
  kDoubtful,
};

struct CheckpointFault {
  FaultSort sort;
  Finding finding;
};

inline constexpr const char* kTrainOnWatched =
    "Train on from a sound checkpoint under `whynan run`, which names the step and the op that do "
    "this.";

using TensorList = std::vector<const SavedTensor*>;

void find_weight_faults(const Checkpoint& checkpoint, std::vector<CheckpointFault>& faults);
void find_statistics_faults(const Checkpoint& checkpoint, std::vector<CheckpointFault>& faults);

bool has_non_finite(const SavedTensor& tensor);
// The finite value of the largest magnitude.
double extreme_of(const SavedTensor& tensor);
// With a place for each of the first tensors, and the statistics of the very first as facts.
Finding tensor_finding(const Rule* rule, const Checkpoint& checkpoint, const TensorList& tensors,
                       std::string (*note_of)(const SavedTensor&));
// "3 of 640 values are NaN, all in row 7".
std::string non_finite_note(const SavedTensor& tensor);
// " and 3 more tensors", or nothing for one.
std::string and_the_rest(std::size_t count, std::string_view noun);

}  // namespace whynan::rules
