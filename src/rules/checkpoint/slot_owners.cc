#include "rules/checkpoint/slot_owners.h"

#include <algorithm>
#include <map>

#include "rules/checkpoint/roles.h"
#include "rules/checkpoint/tensor_name.h"

namespace whynan::rules {
namespace {

using Weights = std::vector<const SavedTensor*>;
using Slots = std::vector<SavedTensor*>;

// Each model has a dict of its own. A moving average of one has no optimizer.
std::vector<Weights> models_in(const std::vector<SavedTensor>& tensors) {
  std::vector<Weights> models;
  for (const SavedTensor& tensor : tensors) {
    if (!is_parameter(tensor.role) && tensor.role != TensorRole::kBuffer) continue;
    if (TensorName(tensor.called()).path_has({"ema"})) continue;
    if (models.empty() || models.back().front()->holder != tensor.holder) models.emplace_back();
    models.back().push_back(&tensor);
  }
  return models;
}

// Gives each slot the first weight of its shape after that of the slot before. Empty if that fails.
Weights first_fit(const Slots& slots, const Weights& weights) {
  Weights owners;
  auto next = weights.begin();
  for (const SavedTensor* slot : slots) {
    next = std::ranges::find(next, weights.end(), slot->shape, &SavedTensor::shape);
    if (next == weights.end()) return {};
    owners.push_back(*next++);
  }
  return owners;
}

// Buffers and frozen weights have no state, so only what fits alike from both ends is certain.
void name_by_order(Slots slots, Weights weights) {
  const Weights forwards = first_fit(slots, weights);
  std::ranges::reverse(slots);
  std::ranges::reverse(weights);
  const Weights backwards = first_fit(slots, weights);
  for (std::size_t at = 0; at < slots.size(); ++at) {
    if (backwards[at] == forwards[slots.size() - 1 - at])
      slots[at]->owner = backwards[at]->called();
  }
}

void name_by_shape(const Slots& slots, const std::vector<Weights>& models) {
  std::map<Shape, Weights> by_shape;
  for (const Weights& model : models) {
    for (const SavedTensor* weight : model) by_shape[weight->shape].push_back(weight);
  }
  for (SavedTensor* slot : slots) {
    const Weights& fitting = by_shape[slot->shape];
    if (slot->owner.empty() && fitting.size() == 1) slot->owner = fitting.front()->called();
  }
}

}  // namespace

void name_slot_owners(std::vector<SavedTensor>& tensors) {
  Slots all;
  std::map<std::string, Slots> by_sort;  // One optimizer's `exp_avg`, or its `exp_avg_sq`.
  for (SavedTensor& tensor : tensors) {
    if (!is_slot(tensor.role) || !tensor.owner.empty() || tensor.shape.empty()) continue;
    all.push_back(&tensor);
    if (const std::size_t at = tensor.name.rfind("state["); at != std::string::npos) {
      by_sort[tensor.name.substr(0, at) + TensorName(tensor.name).leaf].push_back(&tensor);
    }
  }
  if (all.empty()) return;
  const std::vector<Weights> models = models_in(tensors);
  for (auto& [sort, slots] : by_sort) {
    std::ranges::sort(slots, is_naturally_before, &SavedTensor::name);
    // Twin networks with an optimizer each cannot be told apart by their shapes.
    std::vector<const Weights*> fitting;
    for (const Weights& model : models) {
      // Only a pickle keeps the order of the weights.
      if (model.front()->holder && !first_fit(slots, model).empty()) fitting.push_back(&model);
    }
    if (fitting.size() == 1) name_by_order(slots, *fitting.front());
  }
  name_by_shape(all, models);
}

}  // namespace whynan::rules
