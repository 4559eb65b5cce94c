#pragma once

#include <string>

#include "finding/finding.h"

namespace whynan::rules {

Finding corrupt_file(Place place, const std::string& why);
Finding truncated_file(Place place, const std::string& why);
Finding missing_shard(const std::string& file);

}  // namespace whynan::rules
