#pragma once

#include <optional>
#include <string>

#include "evidence/expectations.h"
#include "finding/finding.h"

namespace whynan::rules {

// For a file of records that is compressed, with gzip or else with zlib.
std::optional<Finding> check_compressed_records(const std::string& file, bool is_gzip,
                                                Trainer trainer);

}  // namespace whynan::rules
