#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>

#include "repair/change.h"

namespace whynan::repair {

// Finds the value to fill a column's gaps with. It is exact for up to `capacity` distinct values;
// beyond that, the median and the most frequent value take close neighbours to be equal.
class Imputer {
 public:
  Imputer(Imputation how, std::size_t capacity) : how_(how), capacity_(capacity) {}

  void add(double value);  // Finite.
  // None if nothing was added. Of equally frequent values it gives the smallest.
  std::optional<double> result() const;

 private:
  struct Bin {
    double value = 0;
    std::int64_t count = 0;
  };

  void halve_precision();
  double value_at(std::int64_t rank) const;

  Imputation how_;
  std::size_t capacity_;
  std::int64_t count_ = 0;
  long double sum_ = 0;
  int dropped_bits_ = 0;
  std::map<std::uint64_t, Bin> bins_;  // In the order of their values.
};

}  // namespace whynan::repair
