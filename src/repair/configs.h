#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

#include "io/sink.h"
#include "repair/change.h"
#include "scan/configs.h"

namespace whynan::repair {

// Where the repaired copy of a file or folder will be; none if it is not copied.
using Relocate = std::function<std::optional<std::filesystem::path>(const std::filesystem::path&)>;

// Writes the config with the settings changed that have one right answer, and with its paths
// leading to the copies. The sink encodes as the original was.
void repair_config(const scan::Input& input, const scan::Config& config,
                   const std::vector<scan::DataFile>& data, const Relocate& relocate,
                   const ChangeLog& log, io::Sink& sink);

}  // namespace whynan::repair
