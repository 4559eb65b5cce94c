#pragma once

#include <string_view>

#include "evidence/setup.h"

namespace whynan::formats {

Setup setup_of(const Settings& settings);
Expectations expectations_of(const Settings& settings, const Setup& setup);

// Whether a file with such a key is likely to configure training.
bool is_training_key(std::string_view name);

}  // namespace whynan::formats
