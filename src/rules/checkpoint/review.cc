#include "rules/checkpoint/review.h"

#include "evidence/checkpoint.h"
#include "rules/file/damaged.h"

namespace whynan::rules {

CheckpointReview review_checkpoints(const std::vector<const Checkpoint*>& checkpoints) {
  CheckpointReview review;
  for (const Checkpoint* checkpoint : checkpoints) {
    for (const FileDamage& damage : checkpoint->damage) {
      review.findings.push_back(corrupt_file({.file = damage.file}, damage.why));
    }
  }
  return review;
}

}  // namespace whynan::rules
