#pragma once

#include <optional>
#include <vector>

#include "evidence/trace.h"

namespace whynan {

// The default is the failing step as it was, except that uninitialised memory holds zeros.
struct Experiment {
  enum class Action {
    kRepeat,
    kRevisit,  // Repeat the step at `History::upset_step`, for its data; the weights are today's.
    kReload,   // Fetch `batch` again, with the random state that its loader had.
  };

  Action action = Action::kRepeat;
  // When false, only the targets and the error are wanted.
  bool record_ops = true;

  std::optional<int> batch{};
  // To repeat: the row of `batch` that takes the place of each row. To reload: the rows to load.
  // Empty leaves the batch as it is.
  std::vector<int> rows{};
  // To reload: draw other random numbers, from this seed.
  std::optional<int> seed{};
  // To reload: the class id whose holders get `Value::holds_sought`.
  std::optional<double> sought{};

  // Values of the unchanged repeat whose bad elements are replaced with finite ones.
  std::vector<ValueId> mend{};
  bool poison_new_memory = false;  // Fill it with NaN.
  bool widen = false;              // Compute in float32 what was in 16 bits.
  bool one_thread = false;
  double gradient_scale = 1;  // Multiplies the loss on its way into the backward pass.
};

// A failing step that can be run again. An experiment leaves the program as it found it.
class Subject {
 public:
  virtual ~Subject() = default;
  virtual Trace run(const Experiment& experiment) = 0;
};

}  // namespace whynan
