#pragma once

#include <cstddef>
#include <functional>

#include "scan/input.h"

namespace whynan::scan {

// Calls `task` with each number below `count`: on this thread, and on every core for which the scan
// has no other file. The first exception ends it, and is thrown here.
void share_with_idle_cores(const Input& input, std::size_t count,
                           const std::function<void(std::size_t)>& task);

}  // namespace whynan::scan
