#include <fmt/format.h>

#include <algorithm>

#include "rules/catalog.h"
#include "rules/data/defect.h"

namespace whynan::rules {
namespace {

void check_lengths(const Sample& sample, std::vector<Defect>& defects) {
  const std::pair<std::string, std::size_t>* first = nullptr;
  for (const auto& list : sample.list_lengths) {
    const bool is_corner = list.first.find("bbox") != std::string::npos;
    // Writers leave an empty list for what they do not have.
    if (list.second == 0 && !is_corner) continue;
    if (!first) first = &list;
    if (list.second == first->second) continue;
    defects.push_back(
        {.rule = &kUnequalLists,
         .message = fmt::format("`{}` has length {}, but `{}` has {}", list.first, list.second,
                                first->first, first->second),
         .fix = "Write the record again, with one value in each list for each object.",
         .remedy = Remedy::kDropSample});
    return;
  }
}

Defect defect_for(const Flaw& flaw) {
  Defect defect{.rule = &kMalformedLabel,
                .is_cause = !flaw.is_tolerated,
                .message = flaw.message,
                .fix = "Correct it, or delete it.",
                .box = flaw.box,
                .remedy = flaw.box && !flaw.is_tolerated ? Remedy::kDropBox : Remedy::kNone,
                .flaw = &flaw};
  switch (flaw.kind) {
    case Flaw::Kind::kMalformed:
      break;
    case Flaw::Kind::kDuplicateId:
      defect.rule = &kDuplicateId;
      defect.fix = "Give each an id of its own.";
      defect.remedy = Remedy::kNone;
      break;
    case Flaw::Kind::kUnknownImage:
      defect.rule = &kUnknownImage;
      defect.is_dropped = flaw.is_tolerated;
      break;
    case Flaw::Kind::kUnknownClass:
      defect.rule = &kUnknownClass;
      defect.fix = "Correct the id, or list the category.";
      break;
    case Flaw::Kind::kRepeatedRow:
      defect.rule = &kRepeatedRow;
      defect.fix = "Delete one of them.";
      break;
    case Flaw::Kind::kBadPolygon:
    case Flaw::Kind::kBadMask:
    case Flaw::Kind::kBadKeypoints:
      defect.rule = &kBadSegmentation;
      defect.sort = std::to_string(static_cast<int>(flaw.kind));
      break;
  }
  return defect;
}

}  // namespace

void check_structure(const Sample& sample, const Expectations& expected,
                     std::vector<Defect>& defects) {
  check_lengths(sample, defects);
  for (const Flaw& flaw : sample.flaws) defects.push_back(defect_for(flaw));
  if (expected.trainer == Trainer::kTao && !sample.absent_keys.empty()) {
    defects.push_back({.rule = &kMissingKey,
                       .message = fmt::format("a record lacks `{}`, which TAO requires",
                                              fmt::join(sample.absent_keys, "`, `")),
                       .fix = "Write the records again with these keys."});
  }
}

const Rule kUnequalLists{
    .id = "label/unequal-lists",
    .summary = "a record's per-object lists differ in length",
    .lies_in = LiesIn::kLabels,
    .can_give_nan = true,
    .explanation = R"(
A record keeps corners, classes and weights in separate lists, which are paired
by position. A writer that skips the class of an unknown object but keeps its
box shifts every later class, and a gather runs off the end.

To confirm it, parse the record and print the length of each list.

Mend the writer. --fix drops the record, since the pairing is lost.
)",
};

const Rule kDuplicateId{
    .id = "label/duplicate-id",
    .summary = "an annotation or image id is used twice",
    .lies_in = LiesIn::kLabels,
    .explanation = R"(
pycocotools indexes by id, so one of the two silently replaces the other, and an
image gets another's object. Detectron2 refuses the file. It usually comes from
joining two exports.

To confirm it, count the distinct ids.

Renumber the annotations, as --fix does.
)",
};

const Rule kUnknownImage{
    .id = "label/unknown-image",
    .summary = "an annotation names an image that the file does not list",
    .lies_in = LiesIn::kLabels,
    .explanation = R"(
Readers go through the listed images, so such an annotation is never used. A few
are left over from removed images; many mean that the ids do not match, as when
one side has strings and the other numbers.

To confirm it, look for the id in the file's list of images.

Correct the id, or drop the annotation, as --fix does.
)",
};

const Rule kMalformedLabel{
    .id = "label/malformed",
    .summary = "an annotation cannot be read",
    .lies_in = LiesIn::kLabels,
    .can_give_nan = true,
    .explanation = R"(
A row has the wrong number of columns, a value is not a number, or a required
part is missing. The framework stops, or leaves the whole image out.

To confirm it, look at the line that the report names.

Correct it. --fix drops it.
)",
};

const Rule kBadSegmentation{
    .id = "label/bad-segmentation",
    .summary = "a polygon, a mask or a list of keypoints is invalid",
    .lies_in = LiesIn::kLabels,
    .can_give_nan = true,
    .explanation = R"(
A polygon needs at least three points and an even count of numbers, run lengths
must add up to the image's area, and keypoints come in threes. pycocotools takes
a polygon of four numbers for a box, and fails.

To confirm it, decode the annotation with pycocotools.

Draw it again. --fix drops an object that would stop the training.
)",
};

const Rule kRepeatedRow{
    .id = "label/repeated-row",
    .summary = "the same object is listed twice",
    .lies_in = LiesIn::kLabels,
    .can_give_nan = true,
    .explanation = R"(
Ultralytics removes the copy; other trainers count the object twice. It breaks
nothing.

To confirm it, compare the rows of the file.

Delete one of them.
)",
};

const Rule kMissingKey{
    .id = "file/missing-key",
    .summary = "a record lacks a key that TAO requires",
    .lies_in = LiesIn::kFile,
    .explanation = R"(
TAO's decoder has no defaults for the image, its size and its source id, and
wants the source id to be a number. Records that were written for the Object
Detection API may lack them.

To confirm it, parse the record and list its keys.

Write the records again with TAO's converter.
)",
};

}  // namespace whynan::rules
