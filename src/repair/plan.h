#pragma once

#include "evidence/sample.h"
#include "repair/change.h"
#include "scan/input.h"

namespace whynan::repair {

// Mends what has one right answer, and drops what has none. An image that is missing counts only if
// the dataset `has_images`.
SampleEdit plan_edit(const scan::Input& input, Sample& sample, bool has_images,
                     const ChangeLog& log);

}  // namespace whynan::repair
