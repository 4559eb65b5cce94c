#pragma once

namespace whynan {

// The parts of a training step, in order.
enum class Phase { kData, kForward, kLoss, kBackward, kUpdate };

}  // namespace whynan
