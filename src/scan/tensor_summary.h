#pragma once

#include <string_view>

#include "evidence/checkpoint.h"

namespace whynan::scan {

// What is kept of a run of a tensor's values. Runs are summarised apart, and appended in order.
class TensorSummary {
 public:
  // Integers are left out.
  void add(std::string_view values, DType dtype);
  void append(const TensorSummary& next);
  void write(const ArrayInfo& info, SavedTensor& tensor) const;

 private:
  Stats stats_;
  std::int64_t first_odd_ = -1;
  std::int64_t last_odd_ = -1;
};

}  // namespace whynan::scan
