#include <fmt/core.h>

#include "rules/catalog.h"
#include "rules/data/defect.h"

namespace whynan::rules {

Finding nothing_to_learn(const std::string& file, std::int64_t records, std::int64_t boxes) {
  const std::string message =
      records == 0 ? "the training data holds no records"
      : boxes == 0 ? fmt::format("none of the {} training records has a box", records)
                   : fmt::format("none of the {} boxes in the training data is usable", boxes);
  return {.rule = &kNothingToLearn,
          .confidence = Confidence::kProven,
          .message = message,
          .where = {{.file = file}},
          .fixes = {{"Check the script that writes the records: its keys, and how it divides."}}};
}

const Rule kNothingToLearn{
    .id = "label/nothing-to-learn",
    .summary = "a detector's training data has no usable box at all",
    .lies_in = LiesIn::kLabels,
    .can_give_nan = true,
    .explanation = R"(
An empty shard, an image without objects and a box without area are each
harmless. When that is all there is, the converter is at fault: it was not
closed, wrote other keys, or divided whole numbers. The run then hangs, or
learns only background while its loss falls.

To confirm it, parse the first training record and print its keys and corners.

Mend the script that writes the records.
)",
};

}  // namespace whynan::rules
