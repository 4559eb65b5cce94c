#pragma once

#include "evidence/log_messages.h"

namespace whynan {

enum class Meaning : std::uint8_t {
  kOtherError,  // An exception of no known signature.

  // A value is not finite.
  kNanLoss,
  kNanVariable,
  kScaleAtFloor,

  // These follow from the end of another process.
  kPeerLost,
  kLauncherReport,
};

bool is_numeric(Meaning meaning);
bool is_secondary(Meaning meaning);

}  // namespace whynan
