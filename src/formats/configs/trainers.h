#pragma once

#include <string_view>
#include <vector>

#include "evidence/setup.h"

namespace whynan::formats {

// Each fills in `setup` from the config of one trainer. `setup_of` chooses among them.
void read_label_map(const Settings& settings, Setup& setup);
void read_object_detection(const Settings& settings, Setup& setup);
void read_tao(const Settings& settings, Setup& setup);
void read_ultralytics(const Settings& settings, Setup& setup);
void read_generic(const Settings& settings, Setup& setup);

// The one value that several settings agree on.
const Setting* agreed(std::vector<const Setting*> found);
void add_paths(Setup& setup, const Setting& block, std::string_view path, DataRole role);
// A list of names, or a map from ids to names.
std::vector<ClassName> names_in(const Settings& settings, const Setting& block,
                                std::string_view key);
// The optimizer, its rate and the batch size, by their usual keys.
void read_optimizer(const Settings& settings, Setup& setup);

}  // namespace whynan::formats
