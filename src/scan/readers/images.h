#pragma once

#include <vector>

#include "scan/configs.h"

namespace whynan::scan {

// Pairs the images and the masks of one config by their names, and compares them.
void check_mask_pairs(const std::vector<DataFile>& data, Results& results);

}  // namespace whynan::scan
