#include "rules/inquiry.h"

namespace whynan::rules {

std::optional<blame::Climb> Inquiry::climb() const {
  if (!mechanism.comes_from_magnitude() || !mechanism.operand) return {};
  return blame::climb_to(trace, mechanism.zero ? mechanism.zero->value : *mechanism.operand);
}

}  // namespace whynan::rules
