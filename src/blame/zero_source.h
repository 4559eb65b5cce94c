#pragma once

#include <optional>

#include "evidence/trace.h"

namespace whynan::blame {

// Why a finite value holds the exact zero that a later op could not take.
struct ZeroSource {
  enum class Reason {
    kUnknown,
    kSaturated,    // A softmax, sigmoid or the like rounded to its limit.
    kUnderflowed,  // The result is too small for its type.
    kLostEpsilon,  // A guard was written, but it is too small for the type.
    kCountedNone,  // A count, or a sum over a mask, with nothing in it.
    kCancelled,    // A difference of equal numbers, or the spread of constant ones.
    kGiven,        // It came with the data, the weights or the program.
  };

  Reason reason = Reason::kUnknown;
  ValueId value = 0;  // The earliest value that the walk reached.
  std::optional<OpId> op{};
  double epsilon = 0;
};

ZeroSource zero_source(const Trace& trace, ValueId value);

}  // namespace whynan::blame
