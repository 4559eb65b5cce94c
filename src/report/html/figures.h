#pragma once

#include <string>

#include "finding/picture.h"

namespace whynan::report {

// A `<figure>`, or nothing if there is nothing to draw.
std::string figure_of(const Picture& picture);

}  // namespace whynan::report
