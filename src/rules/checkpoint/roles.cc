#include "rules/checkpoint/roles.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/text.h"
#include "rules/checkpoint/slot_owners.h"
#include "rules/checkpoint/tensor_name.h"

namespace whynan::rules {
namespace {

using Role = TensorRole;

bool is_counter_or_score(const TensorName& name) {
  return name.leaf_has({"best",      "loss",       "losses", "acc",   "accuracy", "metric",
                        "metrics",   "history",    "step",   "steps", "epoch",    "iter",
                        "iteration", "iterations", "lr",     "rate",  "power",    "count",
                        "counter",   "total",      "rng",    "seed",  "fitness"}) ||
         is_one_of(name.leaf, {"min_val", "max_val", "min_vals", "max_vals", "histogram", "score"});
}

bool is_in_bookkeeping(const TensorName& name) {
  const Names words{"history", "metric",  "metrics", "callbacks", "rng",       "scheduler",
                    "loops",   "hparams", "hyper",   "args",      "cfg",       "config",
                    "meta",    "hub",     "logs",    "results",   "schedulers"};
  return name.path_has(words) || name.leaf_has(words);
}

// Optimizers keep references to the weights too, and copies of them in float32.
bool is_in_optimizer(const TensorName& name) {
  if (name.contains({"trainable_variables", "fp32", "master", "param_groups"})) return false;
  return name.path_has({"optimizer", "optimizers", "optim"}) ||
         name.contains({"opt_state", "state[", "exp_avg", "momentum_buffer"});
}

Role slot_role(SavedTensor& tensor, const TensorName& name) {
  const TensorName stored(tensor.name);
  const Names first{"adam", "adamw", "adam_m", "momentum", "rmsprop_1", "ftrl_1", "lamb", "adamax"};
  const Names second{"adam_1",   "adamw_1",    "adam_v", "rmsprop", "adagrad",
                     "adadelta", "adadelta_1", "ftrl",   "lamb_1",  "adamax_1"};
  if (!tensor.holder && !stored.parent.empty() && !is_in_optimizer(stored) &&
      (is_one_of(stored.leaf, first) || is_one_of(stored.leaf, second))) {
    if (tensor.shape.empty() && stored.leaf == "momentum") return Role::kBookkeeping;
    tensor.owner = stored.parent;
    return is_one_of(stored.leaf, first) ? Role::kSlot : Role::kSecondMoment;
  }
  if (!is_in_optimizer(stored)) return Role::kUnknown;
  if (tensor.shape.empty() && is_counter_or_score(name)) return Role::kBookkeeping;
  if (const std::size_t at = tensor.name.find("/.OPTIMIZER_SLOT"); at != std::string::npos) {
    tensor.owner = tensor.name.substr(0, at);
  }
  const bool is_second =
      name.contains({"exp_avg_sq", "square_avg", "acc_delta", "adam/v/", "/nu/", ".nu."}) ||
      is_one_of(name.leaf, {"sum", "v", "vhat", "rms", "exp_inf", "row_var", "col_var"}) ||
      (name.leaf.ends_with("_velocity") && name.contains({"adam", "rmsprop"}));
  return is_second ? Role::kSecondMoment : Role::kSlot;
}

Role statistic_role(SavedTensor& tensor, const TensorName& name) {
  constexpr std::pair<std::string_view, Role> kEndings[] = {
      {"running_mean", Role::kRunningMean},
      {"moving_mean", Role::kRunningMean},
      {"pop_mean", Role::kRunningMean},
      {"running_var", Role::kRunningVariance},
      {"moving_variance", Role::kRunningVariance},
      {"moving_var", Role::kRunningVariance},
      {"running_variance", Role::kRunningVariance},
      {"pop_var", Role::kRunningVariance}};
  for (const auto& [ending, role] : kEndings) {
    if (!name.leaf.ends_with(ending)) continue;
    if (name.leaf.size() > ending.size() + 1) {
      tensor.layer += (tensor.layer.empty() ? "" : "/") +
                      name.leaf.substr(0, name.leaf.size() - ending.size() - 1);
    }
    return role;
  }
  return Role::kUnknown;
}

Role parameter_role(const SavedTensor& tensor, const TensorName& name) {
  if (name.leaf_words.empty()) {
    if (!name.contains({"vars/", "variables/"}) || is_in_bookkeeping(name)) return Role::kUnknown;
    return tensor.shape.size() > 1 ? Role::kWeight : Role::kBias;
  }
  if (name.leaf_has({"sample", "edge", "event", "mask"})) return Role::kUnknown;
  const auto is_at_an_end = [&](Names words) {
    return is_one_of(name.leaf_words.front(), words) || is_one_of(name.leaf_words.back(), words);
  };
  if (is_at_an_end({"bias", "biases", "beta", "b"}) && !is_counter_or_score(name)) {
    return tensor.shape.size() > 1 && name.leaf_words.back() == "b" ? Role::kWeight : Role::kBias;
  }
  if (is_at_an_end({"weight", "weights", "kernel", "w"}) ||
      (!name.parent.empty() && is_one_of(name.leaf, {"embedding", "embeddings"}))) {
    return tensor.shape.size() > 1 ? Role::kWeight : Role::kScale;
  }
  return is_at_an_end({"gamma"}) || name.leaf == "scale" ? Role::kScale : Role::kUnknown;
}

Role role_by_name(SavedTensor& tensor) {
  TensorName name(tensor.called());
  if (name.leaf == "exponentialmovingaverage") name = TensorName(name.parent);
  if (const Role role = slot_role(tensor, name); role != Role::kUnknown) return role;
  tensor.layer = name.parent;
  if (TensorName(tensor.name).contains({"metrics/"})) return Role::kBookkeeping;
  if (const Role role = statistic_role(tensor, name); role != Role::kUnknown) return role;
  return parameter_role(tensor, name);
}

// `mean` and `var` are statistics only as a pair.
void pair_plain_statistics(std::vector<SavedTensor>& tensors) {
  std::map<std::string, std::pair<SavedTensor*, SavedTensor*>> layers;
  for (SavedTensor& tensor : tensors) {
    if (tensor.role != Role::kUnknown || tensor.layer.empty()) continue;
    const std::string leaf = TensorName(tensor.called()).leaf;
    if (is_one_of(leaf, {"mean", "_mean", "avg_mean"})) layers[tensor.layer].first = &tensor;
    if (is_one_of(leaf, {"var", "variance", "_variance", "avg_var"})) {
      layers[tensor.layer].second = &tensor;
    }
  }
  for (const auto& [layer, pair] : layers) {
    if (!pair.first || !pair.second || pair.first->shape != pair.second->shape) continue;
    pair.first->role = Role::kRunningMean;
    pair.second->role = Role::kRunningVariance;
  }
}

std::string top_of(const SavedTensor& tensor) {
  const std::string holder = tensor.holder.value_or("");
  return holder.substr(0, holder.find_first_of(".[", 1));
}

bool is_model_dict(const std::string& key) {
  const TensorName name(key);
  return name.contains({"state_dict"}) ||
         name.leaf_has({"model", "net", "network", "ema", "params", "weights", "module"});
}

Role role_by_place(const SavedTensor& tensor, const std::set<std::string>& model_tops) {
  const TensorName name(tensor.called());
  if (is_counter_or_score(name)) return Role::kBookkeeping;
  const bool is_learnt = name.leaf_has({"token", "tokens", "emb", "embed", "embedding", "alpha",
                                        "temperature", "scale", "params", "param"}) ||
                         name.contains({"fp32", "master"});
  const std::string top = top_of(tensor);
  const bool is_in_model =
      tensor.holder ? model_tops.contains(top) || is_model_dict(top) || model_tops.empty() : true;
  if ((!tensor.holder || !model_tops.contains(top)) && is_in_bookkeeping(name)) {
    return Role::kBookkeeping;
  }
  // Unlike a bound, these are never meant to be infinite.
  if (is_in_model && name.leaf_has({"temperature", "scale"}) && !name.leaf_has({"grad"}) &&
      tensor.stats.count == 1) {
    return Role::kScale;
  }
  if (is_learnt) return Role::kBuffer;
  if (!is_in_model) return Role::kAside;
  const bool may_be_infinite = name.leaf_has(
      {"mask",  "masks",     "causal",     "alibi", "transition", "transitions", "log",
       "prior", "min",       "max",        "low",   "high",       "lower",       "upper",
       "bound", "bounds",    "boundaries", "clip",  "limit",      "limits",      "bins",
       "edges", "threshold", "thresholds", "pad",   "padding",    "inf"});
  return may_be_infinite ? Role::kMask : Role::kBuffer;
}

void assign_roles_by_name(std::vector<SavedTensor>& tensors) {
  for (SavedTensor& tensor : tensors) {
    if (tensor.role == Role::kUnknown) tensor.role = role_by_name(tensor);
  }
  pair_plain_statistics(tensors);
}

bool is_sample_name(const SavedTensor& tensor) {
  return TensorName(tensor.name)
      .leaf_has({"x", "y", "data", "image", "images", "label", "labels", "target", "targets",
                 "input", "inputs", "features", "latent", "latents", "samples", "train", "test",
                 "obs", "ids"});
}

// What `np.savez(file, *model.get_weights())` leaves: kernels, each followed by its bias.
bool is_list_of_layers(const std::vector<SavedTensor>& tensors) {
  int layers = 0;
  for (std::size_t at = 0; at + 1 < tensors.size(); ++at) {
    if (!tensors[at].name.starts_with("arr_") || tensors[at].dtype != DType::kF32) return false;
    const Shape& kernel = tensors[at].shape;
    if (kernel.size() > 1 && tensors[at + 1].shape == Shape{kernel.back()}) ++layers;
  }
  return layers >= 2;
}

bool has_training_state(const Checkpoint& listing) {
  const bool has_numbers = std::ranges::any_of(listing.numbers, [&](const SavedNumber& number) {
    const TensorName name(number.name);
    return name.contains({"param_groups", "_metadata."}) ||
           is_one_of(name.leaf, {"last_epoch", "_growth_tracker"}) ||
           (listing.tensors.empty() && name.leaf == "learning_rate");
  });
  return has_numbers || std::ranges::any_of(listing.tensors, [](const SavedTensor& tensor) {
           return TensorName(tensor.name)
               .contains(
                   {"state_dict", "model_state", "/vars/", "model_weights/", "optimizer_weights/"});
         });
}

}  // namespace

bool is_parameter(Role role) {
  return role == Role::kWeight || role == Role::kBias || role == Role::kScale;
}

bool is_statistic(Role role) {
  return role == Role::kRunningMean || role == Role::kRunningVariance;
}

bool is_slot(Role role) { return role == Role::kSlot || role == Role::kSecondMoment; }

void assign_roles(Checkpoint& checkpoint) {
  assign_roles_by_name(checkpoint.tensors);
  std::set<std::string> model_tops;
  for (const SavedTensor& tensor : checkpoint.tensors) {
    if (is_parameter(tensor.role) || is_statistic(tensor.role)) model_tops.insert(top_of(tensor));
  }
  for (SavedTensor& tensor : checkpoint.tensors) {
    if (tensor.role != Role::kUnknown) continue;
    const bool is_unnamed = tensor.name.starts_with("arr_") || tensor.name.starts_with('[');
    tensor.role =
        is_unnamed && tensor.shape.size() > 1 ? Role::kWeight : role_by_place(tensor, model_tops);
  }
  name_slot_owners(checkpoint.tensors);
}

bool holds_weights(Checkpoint listing) {
  std::vector<SavedTensor>& tensors = listing.tensors;
  if (has_training_state(listing) || is_list_of_layers(tensors)) return true;
  assign_roles_by_name(tensors);
  std::map<std::string, std::set<Role>> layers;
  std::size_t known = 0, arrays = 0;
  bool has_matrix = false, is_in_model = false;
  for (const SavedTensor& tensor : tensors) {
    if (tensor.shape.empty()) continue;
    ++arrays;
    if (is_parameter(tensor.role) || is_statistic(tensor.role)) ++known;
    has_matrix = has_matrix || tensor.role == Role::kWeight;
    is_in_model = is_in_model || is_model_dict(top_of(tensor));
    // Per-sample arrays may be called `w` and `b` too, but a layer has a name.
    if (!tensor.layer.empty() && TensorName(tensor.called()).leaf.size() > 1) {
      layers[tensor.layer].insert(tensor.role);
    }
  }
  const bool has_layer = std::ranges::any_of(layers, [](const auto& layer) {
    return layer.second.contains(Role::kBias) &&
           (layer.second.contains(Role::kWeight) || layer.second.contains(Role::kRunningVariance));
  });
  if (has_layer || (has_matrix && 2 * known > arrays)) return true;
  const std::string file = listing.file.substr(listing.file.rfind('/') + 1);
  const bool is_named_so =
      TensorName("/" + file + "/")
          .path_has({"model", "weights", "params", "ckpt", "checkpoint", "rng", "optimizer"});
  return arrays > 0 && (is_in_model || (is_named_so && !tensors.front().name.empty())) &&
         std::ranges::none_of(tensors, is_sample_name);
}

bool holds_samples(const Checkpoint& listing) {
  return std::ranges::any_of(listing.tensors, is_sample_name) && !holds_weights(listing) &&
         std::ranges::all_of(listing.tensors, [](const SavedTensor& tensor) {
           return TensorName(tensor.name).parent.empty();
         });
}

}  // namespace whynan::rules
