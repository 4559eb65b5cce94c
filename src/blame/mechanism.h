#pragma once

#include <optional>

#include "blame/origin.h"
#include "blame/zero_source.h"
#include "evidence/trace.h"

namespace whynan::blame {

// How an op came to turn good inputs into a bad output, or to refuse them.
struct Mechanism {
  enum class Kind {
    kUnknown,
    kHandedIn,  // No op did: the value was bad already.
    kUninitialised,
    kZero,         // log 0, or a division by 0.
    kNegative,     // The log, root or fractional power of a negative number.
    kOutOfDomain,  // acos beyond 1, a singular matrix.
    kNoElements,   // A reduction over nothing, or the spread of one value.
    kNoAlignment,
    kOverflow,
    kOutOfRange,  // It refused an id or a target.
    kRefused,     // It, or a check after it, refused a finite value for another reason.
  };

  Kind kind = Kind::kUnknown;
  // The operand at fault, and its offending element.
  std::optional<ValueId> operand{};
  double element = 0;
  std::optional<ZeroSource> zero{};

  // Whether a large value further up could be behind it.
  bool comes_from_magnitude() const;
};

Mechanism mechanism_of(const Trace& trace, const Origin& origin);

}  // namespace whynan::blame
