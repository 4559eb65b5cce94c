#include "rules/checkpoint/series.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include "base/order.h"
#include "base/text.h"
#include "rules/checkpoint/roles.h"
#include "rules/checkpoint/save_name.h"
#include "rules/checkpoint/tensor_name.h"

namespace whynan::rules {
namespace {

namespace fs = std::filesystem;
using Count = std::optional<std::int64_t>;

struct NamedSave {
  SaveName name;
  std::string folder;  // In which its series lies.
  Save save{};
  bool has_own_step = false;     // An optimizer's count may start again, and leaves out skips.
  std::size_t architecture = 0;  // A hash of its weights' shapes; 0 if they are not known.
};

using NamedSeries = std::vector<NamedSave>;

NamedSave locate(const std::string& file) {
  fs::path path = file;
  const bool is_saved_model =
      path.filename() == "saved_model.pb" || file.ends_with("variables/variables.index");
  if (path.extension() == ".index") path.replace_extension();
  const bool is_distributed = !path.has_filename() || path.extension() == ".distcp";
  if (is_saved_model || is_distributed) {
    if (path.filename() == "variables") path = path.parent_path();
    path = path.has_parent_path() ? path.parent_path() : ".";
  }
  const auto named = [](const fs::path& place) {
    return NamedSave{SaveName(place.filename()), place.parent_path(), {.point = {.path = place}}};
  };
  NamedSave own = named(path);
  if (own.name.counts_progress) return own;
  // As in `checkpoint-500/global_step500/mp_rank_00_model_states.pt`.
  for (const fs::path& folder : {path.parent_path().parent_path(), path.parent_path()}) {
    NamedSave outer = named(folder);
    const bool is_part = own.name.counters.empty() || is_distributed ||
                         path.stem().native().starts_with("rng_state");
    if (outer.name.counts_progress && is_part) {
      if (folder.filename().native().starts_with("checkpoint-"))
        outer.name.step = outer.name.counters[0];
      return outer;
    }
  }
  if (own.name.is_shard && own.name.counters.empty() && path.has_parent_path()) {
    own.save.point.path = path.parent_path();
  }
  return own;
}

template <typename Predicate>
Count stored(const Save& save, Predicate is_wanted) {
  for (const Checkpoint* file : save.files) {
    for (const SavedNumber& number : file->numbers) {
      if (number.value >= 0 && number.value < 0x1p53 && is_wanted(TensorName(number.name))) {
        return static_cast<std::int64_t>(number.value);
      }
    }
  }
  return {};
}

bool is_at_top(const TensorName& name) {
  return is_one_of(name.parent, {"", "meta", "state", "trainer", "extra_state", "infos"});
}

void find_progress(NamedSave& named) {
  Save& save = named.save;
  const Count step = stored(save, [](const TensorName& name) {
    return is_at_top(name) && is_one_of(name.leaf, {"global_step", "global_steps", "step", "iter",
                                                    "iteration", "iter_num", "num_updates"});
  });
  const Count epoch =
      stored(save, [](const TensorName& name) { return is_at_top(name) && name.leaf == "epoch"; });
  save.point.step = step ? step : named.name.step;
  save.point.epoch = epoch ? epoch : named.name.epoch;
  named.has_own_step = save.point.step.has_value();
  if (named.has_own_step) return;
  save.point.step = stored(save, [](const TensorName& name) {
    return name.whole.ends_with("state[0].step") || name.whole == "optimizer/vars/0" ||
           (name.contains({"optimizer"}) && name.leaf_has({"iter", "iteration", "iterations"}));
  });
}

std::size_t architecture_of(const Save& save) {
  std::size_t sum = 0;
  for (const Checkpoint* file : save.files) {
    for (const SavedTensor& tensor : file->tensors) {
      if (tensor.role != TensorRole::kWeight) continue;
      sum += std::hash<std::string>()(fmt::format("{}", fmt::join(tensor.shape, " ")));
    }
  }
  return save.is_damaged() ? 0 : sum;
}

// Keras numbers its shards as if they were saves: `NAME_00001.weights.h5` of `NAME.weights.json`.
std::string index_or_self(const std::string& file, const std::set<std::string>& files) {
  const std::string index = file.substr(0, file.rfind('_')) + ".weights.json";
  return file.ends_with(".weights.h5") && files.contains(index) ? index : file;
}

std::vector<NamedSave> gather_saves(std::vector<const Checkpoint*> checkpoints) {
  std::ranges::sort(checkpoints, is_naturally_before, &Checkpoint::file);
  std::vector<NamedSave> saves;
  std::map<std::string, std::size_t> places;
  std::set<std::string> files;
  for (const Checkpoint* checkpoint : checkpoints) files.insert(checkpoint->file);
  for (const Checkpoint* checkpoint : checkpoints) {
    NamedSave named = locate(index_or_self(checkpoint->file, files));
    const SaveName& name = named.name;
    const bool has_parts =
        !name.counters.empty() || name.is_shard || named.save.point.path.ends_with(".index.json") ||
        (name.pattern.empty() && checkpoint->origin == Checkpoint::Origin::kPyTorch);
    const std::string key = has_parts ? fmt::format("{}//{}{}", named.folder, name.pattern,
                                                    fmt::join(name.counters, " "))
                                      : named.save.point.path;
    const auto [place, is_new] = places.try_emplace(key, saves.size());
    if (is_new) saves.push_back(named);
    Save& save = saves[place->second].save;
    if (!save.has_weights()) save.point.path = named.save.point.path;
    save.files.push_back(checkpoint);
  }
  for (NamedSave& named : saves) {
    find_progress(named);
    named.architecture = architecture_of(named.save);
  }
  return saves;
}

// A counter that is saved and never advanced says nothing.
void drop_constant_steps(NamedSeries& series) {
  const auto is_zero = [](const NamedSave& named) { return named.save.point.step == 0; };
  if (series.size() < 2 || !std::ranges::all_of(series, is_zero)) return;
  for (NamedSave& named : series) named.save.point.step = named.name.step;
}

void sort_numbered(NamedSeries& series) {
  drop_constant_steps(series);
  const bool have_steps = std::ranges::all_of(series, &NamedSave::has_own_step);
  const bool have_epochs = std::ranges::all_of(
      series, [](const NamedSave& named) { return named.save.point.epoch.has_value(); });
  std::ranges::sort(series, {}, [&](const NamedSave& named) {
    const SavePoint& point = named.save.point;
    return std::tuple(have_epochs ? point.epoch : Count(), have_steps ? point.step : Count(),
                      named.name.counters);
  });
}

bool fits(const NamedSeries& series, const NamedSave& named) {
  return std::ranges::all_of(series, [&](const NamedSave& member) {
    return member.architecture == named.architecture || member.architecture == 0 ||
           named.architecture == 0;
  });
}

// `best.pt` and `last.ckpt` have no number, and belong to the series beside them.
bool join(NamedSeries& series, const NamedSave& loose) {
  const NamedSave& first = series.front();
  const bool is_kin = first.folder == loose.folder && loose.name.is_generic &&
                      (!first.name.counters.empty() || first.name.is_generic);
  if (!is_kin || !fits(series, loose)) return false;
  for (const auto progress : {&SavePoint::step, &SavePoint::epoch}) {
    const auto count_of = [&](const NamedSave& named) { return named.save.point.*progress; };
    if (!count_of(loose) || !std::ranges::all_of(series, [&](const NamedSave& member) {
          return count_of(member).has_value();
        })) {
      continue;
    }
    series.insert(std::ranges::upper_bound(series, count_of(loose), {}, count_of), loose);
    return true;
  }
  const bool is_last =
      loose.name.is_latest || (loose.save.is_damaged() && first.save.has_weights());
  if (is_last) series.push_back(loose);
  return is_last;
}

}  // namespace

bool Save::is_damaged() const {
  return std::ranges::any_of(files, [](const Checkpoint* file) { return !file->damage.empty(); });
}

bool Save::has_weights() const {
  return std::ranges::any_of(files, [](const Checkpoint* file) {
    return std::ranges::any_of(file->tensors, [](const SavedTensor& tensor) {
      return is_parameter(tensor.role) || tensor.role == TensorRole::kBuffer;
    });
  });
}

std::vector<SaveSeries> sort_into_series(const std::vector<const Checkpoint*>& checkpoints) {
  std::map<std::string, NamedSeries> by_pattern;
  NamedSeries loose;
  for (NamedSave& named : gather_saves(checkpoints)) {
    (named.name.counters.empty() ? loose : by_pattern[named.folder + "//" + named.name.pattern])
        .push_back(std::move(named));
  }
  std::vector<NamedSeries> all;
  for (auto& [pattern, numbered] : by_pattern) {
    sort_numbered(numbered);
    all.emplace_back();
    for (NamedSave& named : numbered) {
      if (!fits(all.back(), named)) all.emplace_back();
      all.back().push_back(std::move(named));
    }
  }
  sort_keeping_ties(all, [](const NamedSeries& series) { return -std::ssize(series); });
  sort_keeping_ties(loose, [](const NamedSave& named) {
    return named.name.is_latest || named.save.is_damaged();
  });
  for (NamedSave& named : loose) {
    const bool may_join = named.save.has_weights() || named.save.is_damaged();
    const auto takes = [&](NamedSeries& series) { return join(series, named); };
    if (!may_join || std::ranges::none_of(all, takes)) all.push_back({std::move(named)});
  }

  std::vector<SaveSeries> result(all.size());
  for (std::size_t at = 0; at < all.size(); ++at) {
    for (NamedSave& named : all[at]) result[at].push_back(std::move(named.save));
  }
  return result;
}

}  // namespace whynan::rules
