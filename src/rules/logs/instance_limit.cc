#include <fmt/format.h>

#include <cmath>

#include "base/text.h"
#include "rules/catalog.h"
#include "rules/logs/logged_errors.h"

namespace whynan::rules {
namespace {

// TAO's Mask R-CNN pads each mask by 2 on every side, and the list of masks to its limit.
constexpr std::int64_t kPadding = 4;
constexpr std::int64_t kDefaultLimit = 200;
constexpr std::int64_t kDefaultMaskSize = 112;
constexpr std::int64_t kLargestSetting = 1'000'000;

std::optional<std::int64_t> stated(const Setting* setting, const LoggedSetting* logged) {
  const auto value = setting  ? setting->number
                     : logged ? parse_number(logged->value)
                              : std::nullopt;
  if (!value || !std::isfinite(*value) || *value < 1 || *value > kLargestSetting) return {};
  return static_cast<std::int64_t>(*value);
}

// The side of a padded mask, if `values` is `limit` square ones.
std::int64_t side_for(std::int64_t values, std::int64_t limit) {
  const std::int64_t area = values / limit;
  const std::int64_t side = std::llround(std::sqrt(static_cast<double>(area)));
  return side > kPadding && side < kLargestSetting && side * side == area && values % limit == 0
             ? side
             : 0;
}

// Many sizes happen to be multiples of a square, so the numbers alone show nothing.
bool shows_mask_rcnn(const LogMessages& messages, const LoggedMessage& error) {
  return messages.is_from_mask_rcnn || messages.setting("gt_mask_size") ||
         messages.setting("max_num_instances") ||
         contains_any(error.node, {"process_gt_masks_for_training"});
}

}  // namespace

std::optional<Finding> too_many_instances(const RunLog& log, const LoggedMessage& error,
                                          const RunConfig& config) {
  const std::int64_t given = error.numbers.at(0), wanted = error.numbers.at(1);
  if (wanted <= 0 || given <= wanted) return {};
  const bool has_spec = config && config.setup->is_mask_rcnn;
  if (!has_spec && !shows_mask_rcnn(log.messages, error)) return {};
  const Setting* size_setting =
      has_spec ? config.settings->root().find("maskrcnn_config.gt_mask_size") : nullptr;
  const Setting* limit_setting = has_spec ? config.setup->max_instances : nullptr;
  const auto size = stated(size_setting, log.messages.setting("gt_mask_size"));
  const auto stated_limit = stated(limit_setting, log.messages.setting("max_num_instances"));

  const bool is_of_masks = contains_any(error.node, {"mask"});
  std::int64_t side =
      size ? *size + kPadding : side_for(wanted, stated_limit.value_or(kDefaultLimit));
  if (side == 0) side = kDefaultMaskSize + kPadding;
  std::int64_t unit = side * side;
  if (given % unit != 0 || wanted % unit != 0) {
    // The same limit pads the boxes and the classes.
    const std::int64_t limit = stated_limit.value_or(kDefaultLimit);
    unit = wanted / limit;
    if (!has_spec || wanted % limit != 0 || (unit != 1 && unit != 4) || given % unit != 0)
      return {};
  }
  const bool is_default_size = side == kDefaultMaskSize + kPadding;
  if (!has_spec && !is_of_masks && !size && !is_default_size) return {};

  const std::int64_t count = given / unit, limit = wanted / unit;
  const std::string each = unit == side * side ? fmt::format("masks of {0} x {0}", side)
                                               : fmt::format("rows of {}", unit);
  Finding finding{
      .rule = &kTooManyInstances,
      .role = error.is_survived ? Role::kWarning : Role::kCause,
      .confidence = size ? Confidence::kProven : Confidence::kLikely,
      .message =
          fmt::format("an image has {} instances, but max_num_instances is {}", count, limit),
      .where = {place_in_log(log, error, fmt::format("{} and {} {}", count, limit, each))},
      .facts = {{"instances", count}, {"limit", limit}},
      .fixes = {{fmt::format("Raise `max_num_instances` in `data_config` to the largest count in "
                             "the data: {} or more.",
                             count)}}};
  if (limit_setting) {
    finding.where.push_back(config.place(
        *limit_setting, stated_limit.value_or(kDefaultLimit) == limit
                            ? "set here"
                            : fmt::format("the run that wrote this log had {}", limit)));
  }
  if (size_setting && unit == side * side) {
    finding.where.push_back(config.place(*size_setting, fmt::format("padded to {}", side)));
  }
  finding.notes.push_back(
      {labels::kNext,
       "whynan check LOG SPEC ANNOTATIONS, which names the image and the largest count"});
  return finding;
}

}  // namespace whynan::rules
