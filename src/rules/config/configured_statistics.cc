#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"
#include "rules/catalog.h"
#include "rules/config/review.h"

namespace whynan::rules {
namespace {

// How a config treats batch norm. Both are null if it does not say.
struct BatchNorm {
  const Setting* frozen_by = nullptr;  // A block, if that is its default.
  const Setting* trained_by = nullptr;
  std::string remedy{};
};

BatchNorm in_object_detection(const Setting& root) {
  if (const Setting* model = root.find("model.faster_rcnn")) {
    const Setting* frozen = model->find("freeze_batchnorm");
    if (frozen && frozen->is_on()) return {frozen, nullptr, "`freeze_batchnorm: false`"};
    const Setting* trainable = model->find("feature_extractor.batch_norm_trainable");
    if (trainable && trainable->is_on()) return {.trained_by = trainable};
    return {trainable ? trainable : model->find("feature_extractor"), nullptr,
            "`batch_norm_trainable: true` in `feature_extractor`"};
  }
  const Setting* frozen = root.find("model.ssd.freeze_batchnorm");
  if (frozen && frozen->is_on()) return {frozen, nullptr, "`freeze_batchnorm: false`"};
  const Setting* layer = root.find("model.ssd.feature_extractor.conv_hyperparams.batch_norm");
  const Setting* trains = layer ? layer->find("train") : nullptr;
  return {.trained_by = trains && !trains->is_on() ? nullptr : layer};
}

BatchNorm in_common_keys(const Settings& settings) {
  for (const Setting* flag : settings.named(
           {"freeze_bn", "frozen_bn", "freeze_batchnorm", "freeze_batch_norm", "norm_eval"})) {
    if (flag->is_on()) return {flag, nullptr, fmt::format("`{}` to false", flag->key)};
    if (flag->is_off()) return {.trained_by = flag};
  }
  for (const Setting* layer : settings.named({"norm", "norm_layer", "norm_type"})) {
    const std::string word = layer->word();
    if (contains_any(word, {"frozenb", "frozen_b"})) {
      return {layer, nullptr, fmt::format("`{}` to a batch norm that trains", layer->key)};
    }
    if (is_one_of(word, {"bn", "batch", "batchnorm", "batch_norm", "batchnorm2d"})) {
      return {.trained_by = layer};
    }
  }
  return {};
}

void check_from_scratch(Review& review, const BatchNorm& norm) {
  const Settings& settings = review.settings;
  const Trainer trainer = review.setup.trainer;
  const Setting* empty = nullptr;
  for (const Setting& setting : settings.each()) {
    const bool names_weights =
        setting.name.starts_with("pretrain") || setting.name.starts_with("resume") ||
        is_one_of(setting.name, {"fine_tune_checkpoint", "checkpoint", "checkpoint_path", "weights",
                                 "encoder_weights", "backbone_weights", "init_checkpoint",
                                 "init_cfg", "load_from", "pruned_model_path"});
    if (!names_weights) continue;
    if (!setting.is_off()) return;
    if (!empty && !setting.name.starts_with("resume")) empty = &setting;
  }
  // Other trainers may load weights unasked, so their configs must say that they do not.
  if (trainer == Trainer::kUnknown && !empty) return;
  const bool is_api = trainer == Trainer::kObjectDetectionApi;
  if (is_api && !settings.root().find("train_config")) return;
  const std::string key = empty                       ? empty->key
                          : is_api                    ? "fine_tune_checkpoint"
                          : review.setup.is_mask_rcnn ? "checkpoint"
                          : settings.root().find("model_config.num_layers")
                              ? "pretrained_model_file"
                              : "pretrained_weights";
  Finding& finding = review.report(
      kFrozenFromScratch, Role::kCause,
      fmt::format("the model trains from scratch, with no `{}`, while batch norm is frozen at its "
                  "initial statistics",
                  key),
      fmt::format("Load pretrained weights with `{}`.", key),
      {norm.frozen_by, empty || !is_api ? empty : settings.root().find("train_config")});
  finding.where.front().note = norm.frozen_by->is_block
                                   ? "`batch_norm_trainable` is false by default"
                                   : "freezes batch norm";
  if (finding.where.size() > 1) finding.where.back().note = "loads no weights";
  finding.notes = {{labels::kWhy,
                    "at mean 0 and variance 1 it normalises nothing, so the activations "
                    "grow with each layer"}};
  finding.fixes.push_back(
      {fmt::format("Or set {}, with a batch of 8 or more on each device.", norm.remedy)});
}

}  // namespace

void review_normalisation(Review& review) {
  const BatchNorm norm = review.setup.trainer == Trainer::kObjectDetectionApi
                             ? in_object_detection(review.settings.root())
                             : in_common_keys(review.settings);
  if (norm.frozen_by) check_from_scratch(review, norm);
  const Setting* batch = review.setup.batch_size;
  if (norm.trained_by && number_or(batch, 0) == 1) {
    review.report(kBatchOfOne, Role::kWarning,
                  fmt::format("`{}` is 1 while batch norm trains, so its statistics come from a "
                              "single image",
                              batch->key),
                  "Use a larger batch, or freeze batch norm and start from pretrained weights.",
                  {batch, norm.trained_by});
  }
}

const Rule kFrozenFromScratch{
    .id = "norm/frozen-from-scratch",
    .summary = "a config freezes batch norm and loads no weights",
    .lies_in = LiesIn::kStatistics,
    .can_give_nan = true,
    .can_explode = true,
    .explanation = R"(
Frozen batch norm applies stored statistics. With no checkpoint these are mean 0
and variance 1, so it normalises nothing, and the activations of a deep random
network grow until the loss is NaN. Gradient clipping cannot help the forward
pass. The Object Detection API's Faster R-CNN freezes batch norm by default.

To confirm it, look in the log for a line that restores weights: a checkpoint in
the model folder counts too. Without one, the very first loss is huge.

Set `fine_tune_checkpoint` (TAO: `checkpoint` or `pretrained_weights`). To train
from scratch, let batch norm train, with a batch of 8 or more on each device.
)",
};

const Rule kBatchOfOne{
    .id = "norm/batch-of-one",
    .summary = "batch norm trains on batches of one sample",
    .lies_in = LiesIn::kStatistics,
    .can_give_nan = true,
    .explanation = R"(
Batch norm then takes its statistics from one image. Where a feature map has
shrunk to one pixel the variance is 0, and elsewhere the running statistics are
so noisy that evaluation can fail while training looks well. Synchronised batch
norm over many devices is not affected, so this is only a warning.

To confirm it, compare the loss of one batch in training and in evaluation mode.

Use a larger batch, freeze batch norm on pretrained weights, or use group norm.
)",
};

}  // namespace whynan::rules
