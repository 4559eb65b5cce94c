#pragma once

#include <functional>
#include <optional>
#include <string_view>

#include "evidence/trace.h"

namespace whynan::blame {

// Where, in the trace of a reload, a field of the batch first had its flaw.
struct LoadOrigin {
  enum class Stage {
    kStored,     // It was read as it is.
    kTransform,  // A statement made it from good data.
    kInPlace,    // A statement changes the stored data at every load.
    kCollation,  // The samples left the dataset without it.
  };

  Stage stage = Stage::kStored;
  ValueId value = 0;
  std::optional<OpId> op{};
  std::optional<int> row{};
};

using Flaw = std::function<bool(const Value&)>;

// None when the reloaded `field` is free of the flaw. `row` is the sample to prefer.
std::optional<LoadOrigin> load_origin(const Trace& reload, std::string_view field,
                                      std::optional<int> row, const Flaw& has_flaw);

}  // namespace whynan::blame
