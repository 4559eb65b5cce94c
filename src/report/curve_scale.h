#pragma once

#include <string>

#include "finding/picture.h"

namespace whynan::report {

// Places the finite values of a curve between 0 and 1, by their logarithms if they span much.
class CurveScale {
 public:
  explicit CurveScale(const CurvePicture& curve);

  double share_of(double value) const;
  double value_at(double share) const;
  bool is_logarithmic() const { return is_logarithmic_; }

 private:
  double low_ = 0;
  double high_ = 0;
  bool is_logarithmic_ = false;
};

// "▁▁▂▅█✕ 0.5 to 1543, steps 0 to 31". Empty for a curve too short to have a shape.
std::string sparkline(const CurvePicture& curve);

}  // namespace whynan::report
