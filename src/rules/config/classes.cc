#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/text.h"
#include "rules/catalog.h"
#include "rules/config/review.h"
#include "rules/wording.h"

namespace whynan::rules {
namespace {

void reject_item(Review& review, Role role, std::string message, std::string fix,
                 const ClassName& item, const ClassName* earlier = nullptr) {
  Finding& finding = review.report(kInvalidLabelMap, role, std::move(message), std::move(fix), {});
  finding.where = {place_at(item.source, {})};
  if (earlier) finding.where.push_back(place_at(earlier->source, "first used here"));
}

void check_label_map(Review& review) {
  std::map<std::int64_t, const ClassName*> by_id;
  std::map<std::string, const ClassName*> by_name;
  for (const ClassName& item : review.setup.classes) {
    const std::string& name = item.name.empty() ? item.display_name : item.name;
    const bool is_background = item.name == "background" || item.display_name == "background";
    const std::int64_t id = item.id.value_or(0);
    if (id < 0 || (id == 0 && !is_background)) {
      reject_item(
          review, Role::kCause,
          fmt::format("the label map gives `{}` {}, but ids start at 1: 0 is the background", name,
                      item.id ? fmt::format("id {}", id) : "no whole number as its id"),
          "Number the classes from 1, here and in the records.", item);
    }
    // The API allows several names for one class, but two classes under one id are far likelier.
    if (const auto [earlier, is_new] = by_id.emplace(id, &item); !is_new && id > 0) {
      const ClassName& other = *earlier->second;
      const bool is_synonym = other.name == item.name || (!item.display_name.empty() &&
                                                          other.display_name == item.display_name);
      reject_item(
          review, is_synonym ? Role::kWarning : Role::kCause,
          fmt::format("the label map gives id {} to both `{}` and `{}`", id, other.name, name),
          "Give each class an id of its own.", item, &other);
    }
    if (item.name.empty()) continue;
    if (const auto [earlier, is_new] = by_name.emplace(name, &item);
        !is_new && earlier->second->id != item.id) {
      reject_item(review, Role::kCause,
                  fmt::format("the label map lists `{}` under two ids, so id {} gets no boxes",
                              name, earlier->second->id.value_or(0)),
                  "Give each class a name of its own.", item, earlier->second);
    }
  }
}

void report_count(Review& review, Role role, const std::string& against, std::int64_t wanted) {
  const Setting& count = *review.setup.num_classes;
  Finding& finding = review.report(
      kClassCount, role, fmt::format("`{}` is {}, but {}", count.key, count.value, against),
      fmt::format("Set `{}` to {}, or correct the list of classes.", count.key, wanted), {&count});
  const ClassName last = std::ranges::max(review.setup.classes, {}, &ClassName::id);
  finding.where.push_back(place_at(last.source, "the last class"));
}

void check_count(Review& review, std::int64_t count) {
  const Setup& setup = review.setup;
  const std::int64_t names = std::ssize(setup.classes);
  const std::string listed =
      fmt::format("{} {} named", names, names == 1 ? "class is" : "classes are");
  if (setup.trainer == Trainer::kObjectDetectionApi) {
    const std::int64_t highest = std::ranges::max(setup.classes, {}, &ClassName::id).id.value_or(0);
    if (highest == count || highest < 1) return;
    report_count(review, highest > count ? Role::kCause : Role::kWarning,
                 fmt::format("the ids of the label map run up to {}", highest), highest);
  } else if (setup.trainer == Trainer::kUltralytics) {
    if (names != count) report_count(review, Role::kCause, listed, names);
  } else if (count > names + 1) {
    report_count(review, Role::kWarning, listed, names);
  } else if (count < names && (count != 1 || names != 2)) {
    // A name for the background or for what is ignored may not count.
    const bool has_spare = std::ranges::any_of(setup.classes, [](const ClassName& one) {
      return contains_any(plain_name(one.name), {"background", "bg", "void", "ignore", "unlabel"});
    });
    report_count(review, has_spare && count + 1 == names ? Role::kWarning : Role::kCause, listed,
                 names);
  }
}

}  // namespace

void review_classes(Review& review) {
  const Setup& setup = review.setup;
  if (setup.is_label_map) return check_label_map(review);
  for (const ClassName& item : setup.classes) {
    if (setup.trainer != Trainer::kUltralytics || item.id < std::ssize(setup.classes)) continue;
    reject_item(
        review, Role::kCause,
        fmt::format("`names` gives `{}` id {}, but the ids of {} classes must run from 0 "
                    "to {}",
                    item.name, item.id.value_or(0), setup.classes.size(), setup.classes.size() - 1),
        "Number the classes from 0 without gaps, here and in the label files.", item);
  }
  const auto count = setup.num_classes ? setup.num_classes->integer() : std::nullopt;
  if (!count) return;
  if (!setup.classes.empty() && (*count > 0 || setup.trainer != Trainer::kUnknown)) {
    check_count(review, *count);
  } else if (setup.is_mask_rcnn && *count < 2) {
    review.report(
        kClassCount, Role::kCause,
        fmt::format("`num_classes` is {}, but TAO counts the background as a class", *count),
        "Set `num_classes` to the number of categories plus 1.", {setup.num_classes});
  }
}

const Rule kClassCount{
    .id = "config/class-count",
    .summary = "the number of classes does not fit the list of classes",
    .lies_in = LiesIn::kConfig,
    .can_give_nan = true,
    .explanation = R"(
With too few classes, the objects of the last ones get a target of all zeros or
an index past the end: they are never learnt, or the loss is NaN. Too many only
waste outputs, and are a warning, except for Ultralytics, which refuses both.

To confirm it, compare the number with the highest id in the label map, or with
the length of `names`.

For the Object Detection API, `num_classes` is the highest id. For TAO's Mask
R-CNN it is one more, for the background. For Ultralytics, `nc` is the number of
names. `--fix` raises a number that is too low for either list, or that leaves
out TAO's background.
)",
};

const Rule kInvalidLabelMap{
    .id = "config/invalid-label-map",
    .summary = "a label map has an id or a name that cannot be used",
    .lies_in = LiesIn::kConfig,
    .explanation = R"(
The Object Detection API keeps id 0 for the background, and refuses a map that
gives it to a class. Two names with one id become one class, and of two ids with
one name only the last gets any boxes. Ultralytics numbers its `names` from 0,
without gaps.

To confirm it, look at the items that the report quotes.

Give each class one name and one id, and write the records again if they hold
the old ids.
)",
};

}  // namespace whynan::rules
