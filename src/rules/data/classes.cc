#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "rules/catalog.h"
#include "rules/data/defect.h"

namespace whynan::rules {
namespace {

void check_name(const std::string& name, const Expectations& expected, Defect defect,
                std::vector<Defect>& defects) {
  if (expected.label_map.contains(name)) return;
  const auto similar = std::ranges::find_if(expected.label_map, [&](const auto& known) {
    return lower_case(known.first) == lower_case(trimmed(name));
  });
  defect.rule = &kUnknownClass;
  defect.message = fmt::format("the class '{}' is not in {}, so its boxes are dropped", name,
                               expected.label_map_file);
  defect.fix = similar == expected.label_map.end()
                   ? "Correct the name, or add it to the label map."
                   : fmt::format("Spell it '{}', as the label map does.", similar->first);
  if (similar != expected.label_map.end()) defect.meant = similar->first;
  defect.sort = name;
  defect.is_dropped = true;
  defects.push_back(std::move(defect));
}

void check_id(std::int64_t id, const Sample& sample, const Expectations& expected, Defect defect,
              std::vector<Defect>& defects) {
  defect.rule = &kClassOutOfRange;
  defect.remedy = Remedy::kDropBox;
  defect.fix = "Correct the box's class, or raise the number of classes.";
  if (!expected.num_classes) {
    if (id >= 0) return;
    defect.message = fmt::format("a box has class {}", id);
    defect.fix = "Correct the box's class.";
    defect.is_cause = sample.layout == Layout::kYolo;
    defects.push_back(std::move(defect));
    return;
  }
  // TAO counts the background, which is class 0.
  const bool is_tao = expected.trainer == Trainer::kTao;
  const std::int64_t first = is_tao ? 1 : expected.first_class;
  const std::int64_t last = expected.first_class + expected.num_classes->value - 1;
  // Whether an unknown trainer counts from 0 or from 1 is not known either.
  const bool may_count_from_one =
      expected.trainer == Trainer::kUnknown && sample.layout != Layout::kYolo;
  if (id >= first && id <= last + (may_count_from_one ? 1 : 0)) return;
  if (expected.ignore_index && id == expected.ignore_index->value) return;
  defect.setting = expected.num_classes;
  defect.message = fmt::format("a box has class {}, but `{}` gives {} classes, with ids {} to {}",
                               id, expected.num_classes->key, last - first + 1, first, last);
  if (id == last + 1 && is_tao) {
    defect.fix = fmt::format("Count the background too: set `num_classes` to {}.", id + 1);
    defect.remedy = Remedy::kNone;
  } else if (id == last + 1 && first == 0) {
    defect.fix = "If the ids start at 1, subtract 1 from every label. Otherwise add the class.";
  }
  if (id == 0) {
    defect.fix = "Number the classes from 1: add 1 to every label, not only to this one.";
    defect.remedy = Remedy::kNone;
    defect.sort = "zero";
  }
  defects.push_back(std::move(defect));
}

}  // namespace

void check_classes(const Sample& sample, const Expectations& expected,
                   std::vector<Defect>& defects) {
  const bool is_tao = expected.trainer == Trainer::kTao;
  // Most readers of COCO renumber its categories; TAO takes the ids as they are.
  if (sample.layout == Layout::kCoco && !is_tao) return;
  for (std::size_t index = 0; index < sample.boxes.size(); ++index) {
    const Box& box = sample.boxes[index];
    const bool name_decides = !box.class_name.empty() && !is_tao && sample.layout != Layout::kYolo;
    const bool is_a_number = box.class_id && sample.layout == Layout::kBoxList;
    if (name_decides && !expected.label_map.empty() && !is_a_number) {
      check_name(box.class_name, expected, {.box = index}, defects);
    } else if (!name_decides && box.class_id) {
      check_id(*box.class_id, sample, expected, {.box = index}, defects);
    }
  }
}

const Rule kClassOutOfRange{
    .id = "label/class-out-of-range",
    .summary = "a box's class id is not one that the config has",
    .lies_in = LiesIn::kLabels,
    .can_give_nan = true,
    .explanation = R"(
The Object Detection API numbers classes from 1, and gives a box of class 0 or
beyond num_classes an all-zero target without a word. TAO counts the background
in num_classes. Ultralytics numbers from 0, and refuses an id of nc or more.

To confirm it, list the distinct class ids of the dataset.

Renumber the classes, or raise the number in the config. --fix drops a few
stray boxes with an id that is too high. It leaves more than seven, which are a
class, and a dataset that starts at 0, since all of its ids are then wrong.
)",
};

const Rule kUnknownClass{
    .id = "label/unknown-class",
    .summary = "a box's class is not in the label map or the categories",
    .lies_in = LiesIn::kLabels,
    .can_give_nan = true,
    .explanation = R"(
The Object Detection API looks a record's class text up in the label map, and
silently drops a box whose text is not there. A stray typo costs one box; a
difference in case or spelling costs a whole class. A COCO annotation with an
unlisted category raises a KeyError.

To confirm it, compare the distinct class names with the label map.

Correct the name, or add the class.
)",
};

}  // namespace whynan::rules
