#include "formats/configs/trainers.h"

#include <algorithm>

#include "base/text.h"

namespace whynan::formats {
namespace {

std::vector<const Setting*> for_training(std::vector<const Setting*> found) {
  std::erase_if(found, [](const Setting* one) {
    return contains_any(one->parent->path(), {"eval", "valid", "val_", "test", "infer"}) ||
           one->parent->name == "val";
  });
  return found;
}

}  // namespace

const Setting* agreed(std::vector<const Setting*> found) {
  std::erase_if(found, [](const Setting* one) { return !one->number; });
  const auto differs = [&](const Setting* one) { return one->number != found.front()->number; };
  const bool is_agreed =
      found.size() == 1 || (!found.empty() && std::ranges::none_of(found, differs));
  return is_agreed ? found.front() : nullptr;
}

void add_paths(Setup& setup, const Setting& block, std::string_view path, DataRole role) {
  for (const Setting* setting : block.all(path)) {
    if (!setting->value.empty()) setup.paths.push_back({.setting = setting, .role = role});
  }
}

std::vector<ClassName> names_in(const Settings& settings, const Setting& block,
                                std::string_view key) {
  std::vector<ClassName> names;
  for (const Setting* entry : block.all(key)) {
    if (entry->is_item && !entry->is_block) {
      names.push_back({std::ssize(names), entry->value, {}, settings.source_of(*entry)});
    }
    if (entry->is_item) continue;
    for (const Setting* child : entry->children) {
      const bool is_id = !child->key.empty() && child->key.size() < 10 &&
                         child->key.find_first_not_of("0123456789") == std::string::npos;
      if (!is_id || child->is_item) return {};
      names.push_back({std::stoll(child->key), child->value, {}, settings.source_of(*child)});
    }
  }
  return names;
}

void read_optimizer(const Settings& settings, Setup& setup) {
  std::vector<const Setting*> rates;
  for (const Setting& setting : settings.each()) {
    if (setting.is_scalar() && is_rate_key(setting.name)) rates.push_back(&setting);
    if (!setting.parent || !setup.optimizer.empty()) continue;
    const std::string text = setting.name + " " + setting.word();
    if ((contains_any(setting.path(), {"optim"}) || setting.name == "opt") &&
        contains_any(text, {"adam", "sgd", "rmsprop", "lion", "adadelta", "adagrad", "lars"})) {
      setup.optimizer = text;
    }
  }
  setup.rate = agreed(rates);
  setup.batch_size = agreed(for_training(settings.named(kBatchKeys)));
}

}  // namespace whynan::formats
