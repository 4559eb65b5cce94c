#pragma once

#include <span>

namespace whynan::io {

// For a forked child that runs the user's code: cuts every way by which it could change what its
// parent or any other process sees, for good. It can still read files, and use the `kept`
// descriptors. Throws `std::system_error` if the system does not allow it.
void isolate_this_process(std::span<const int> kept);

}  // namespace whynan::io
