#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace whynan::rules {

// What the name of a checkpoint's file or folder says, such as
// `epoch=3-step=800-val_loss=0.21.ckpt`.
struct SaveName {
  explicit SaveName(std::string name);

  // The words that all saves of one run share; `fold2` is one of them, and `optimizer` is not.
  std::string pattern;
  std::vector<std::int64_t> counters;
  std::optional<std::int64_t> step;
  std::optional<std::int64_t> epoch;
  bool counts_progress = false;  // A word such as `step` or `checkpoint` precedes a counter.
  bool is_shard = false;
  bool is_latest = false;
  bool is_generic = true;  // It has only words such as `best`, `last` and `model`.
};

}  // namespace whynan::rules
