#include "formats/example_sample.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/text.h"
#include "formats/image.h"

namespace whynan::formats {
namespace {

using namespace std::string_view_literals;
using Type = Feature::Type;

constexpr auto kFormat = "image/format"sv;
constexpr auto kSourceId = "image/source_id"sv;
constexpr auto kWidth = "image/width"sv;
constexpr auto kHeight = "image/height"sv;
constexpr auto kObject = "image/object/"sv;
constexpr auto kLabel = "image/object/class/label"sv;
constexpr auto kText = "image/object/class/text"sv;
constexpr auto kWeight = "image/object/weight"sv;
constexpr auto kArea = "image/object/area"sv;
constexpr auto kIsCrowd = "image/object/is_crowd"sv;
constexpr auto kMask = "image/object/mask"sv;
constexpr std::array kCorners{"image/object/bbox/xmin"sv, "image/object/bbox/ymin"sv,
                              "image/object/bbox/xmax"sv, "image/object/bbox/ymax"sv};

// The values of one type under a key: none if it is absent, or of another type.
template <typename Value>
const std::vector<Value>& list(const Example& example, std::string_view key,
                               std::vector<Value> Feature::* values) {
  static const std::vector<Value> none;
  const Feature* feature = example.find(key);
  return feature ? feature->*values : none;
}

std::size_t length_of(const Example& example, std::string_view key) {
  const Feature* feature = example.find(key);
  return feature ? feature->size() : 0;
}

std::string text_of(const Example& example, std::string_view key) {
  const auto& values = list(example, key, &Feature::bytes);
  return values.empty() ? "" : std::string(values.front());
}

std::optional<std::int64_t> int_of(const Example& example, std::string_view key) {
  const auto& values = list(example, key, &Feature::ints);
  return values.size() == 1 ? std::optional(values.front()) : std::nullopt;
}

bool has_text_source_id(const Example& example) {
  const std::string id = text_of(example, kSourceId);
  return !id.empty() && !parse_number(id);
}

// The keys for images may also hold raw pixels, which have no structure to check.
bool is_encoded(std::string_view key, std::string_view bytes, const Sample& sample) {
  if (image_format_of(bytes) != ImageFormat::kUnknown) return true;
  const std::string format = lower_case(sample.stated_format);
  if (!format.empty()) return format == "jpeg" || format == "jpg" || format == "png";
  const std::int64_t width = sample.stated_width.value_or(0);
  return key == kEncodedImageKey &&
         (bytes.empty() || (width > 0 && std::ssize(bytes) % width != 0));
}

void note_wrong_types(const Example& example, Sample& sample) {
  constexpr std::array kNames{"empty"sv, "bytes"sv, "float"sv, "int64"sv};
  const auto expect = [&](std::string_view key, Type type) {
    const Feature* feature = example.find(key);
    if (!feature || feature->type == Type::kNone || feature->type == type) return;
    sample.flaws.push_back({.message = fmt::format("`{}` is stored as {}, but is read as {}", key,
                                                   kNames[static_cast<int>(feature->type)],
                                                   kNames[static_cast<int>(type)])});
  };
  for (const auto key : kCorners) expect(key, Type::kFloat);
  expect(kArea, Type::kFloat);
  for (const auto key : {kWidth, kHeight, kLabel, kIsCrowd}) expect(key, Type::kInt64);
  for (const auto key : {kEncodedImageKey, kSourceId}) expect(key, Type::kBytes);
}

void read_boxes(const Example& example, Trainer trainer, Sample& sample) {
  std::array<const std::vector<float>*, 4> sides{};
  std::size_t count = SIZE_MAX;
  for (std::size_t side = 0; side < sides.size(); ++side) {
    sides[side] = &list(example, kCorners[side], &Feature::floats);
    count = std::min(count, sides[side]->size());
  }
  const auto& labels = list(example, kLabel, &Feature::ints);
  const auto& texts = list(example, kText, &Feature::bytes);
  const auto& weights = list(example, kWeight, &Feature::floats);
  const auto& crowds = list(example, kIsCrowd, &Feature::ints);
  sample.boxes.reserve(count);
  // Of a list with another length, nobody can tell which value belongs to which box.
  for (std::size_t i = 0; i < count; ++i) {
    Box box{.corners = Corners{(*sides[0])[i], (*sides[1])[i], (*sides[2])[i], (*sides[3])[i]}};
    if (labels.size() == count) box.class_id = labels[i];
    if (texts.size() == count && trainer != Trainer::kTao) box.class_name = texts[i];
    if (weights.size() == count && trainer != Trainer::kTao) box.weight = weights[i];
    box.is_crowd = crowds.size() == count && crowds[i] != 0;
    sample.boxes.push_back(std::move(box));
  }
}

// A parser cannot tell an empty list from an absent one, so only the lists it needs count as empty.
void note_lengths(const Example& example, Trainer trainer, Sample& sample) {
  const auto note = [&](std::string_view key, bool is_needed) {
    const std::size_t length = length_of(example, key);
    if (length > 0 || is_needed) sample.list_lengths.emplace_back(key, length);
  };
  const bool has_corners =
      std::ranges::any_of(kCorners, [&](auto key) { return length_of(example, key) > 0; });
  if (!has_corners && !reads_records(trainer)) return;
  for (const auto key : kCorners) note(key, true);
  for (const auto key : {kLabel, kArea, kIsCrowd}) note(key, false);
  if (trainer != Trainer::kTao) {
    for (const auto key : {kText, kWeight, "image/object/difficult"sv}) note(key, false);
  }
  if (!list(example, kMask, &Feature::bytes).empty()) note(kMask, false);
}

void note_bad_masks(const Example& example, bool is_deep, Sample& sample) {
  if (!sample.image || sample.image->width == 0) return;
  const Image& image = *sample.image;
  const auto add = [&](std::string message, std::optional<std::size_t> box) {
    sample.flaws.push_back(
        {.kind = Flaw::Kind::kBadMask, .message = std::move(message), .box = box});
  };
  const auto& masks = list(example, kMask, &Feature::bytes);
  for (std::size_t i = 0; i < std::min(masks.size(), sample.boxes.size()); ++i) {
    const Image mask = is_deep ? inspect_image(masks[i], true) : inspect_image_header(masks[i]);
    if (!mask.damage.empty()) {
      add(fmt::format("the mask of object {} cannot be decoded: {}", i, mask.damage), i);
    } else if (mask.width != image.width || mask.height != image.height) {
      add(fmt::format("the mask of object {} is {}x{}, but its image is {}x{}", i, mask.width,
                      mask.height, image.width, image.height),
          i);
    }
  }
  const std::size_t values = list(example, kMask, &Feature::floats).size();
  const auto pixels = static_cast<std::size_t>(image.width * image.height);
  if (values > 0 && (values % pixels != 0 || values / pixels != sample.boxes.size())) {
    add(fmt::format("`{}` has {} values, which is not {} masks of {}x{}", kMask, values,
                    sample.boxes.size(), image.width, image.height),
        {});
  }
}

// The class of a whole image is an object without corners. TFDS writes -1 for "not labelled".
void read_image_class(const Example& example, Sample& sample) {
  auto label = int_of(example, "image/class/label");
  if (!label) label = int_of(example, "label");
  if (label && *label != -1) sample.boxes.push_back({.class_id = label});
}

// A list may hold several values for each object: keypoints, or the pixels of a mask.
template <typename Value>
void drop_objects(const std::vector<std::size_t>& dropped, std::size_t count,
                  std::vector<Value>& values) {
  if (values.empty() || values.size() % count != 0) return;
  const std::size_t stride = values.size() / count;
  std::size_t kept = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (!std::ranges::binary_search(dropped, i / stride)) values[kept++] = values[i];
  }
  values.resize(kept);
}

void edit_objects(const SampleEdit& edit, std::size_t count, Feature& feature) {
  const auto side = std::ranges::find(kCorners, feature.key);
  for (const auto& [box, corners] : edit.moved_boxes) {
    if (side == kCorners.end() || box >= feature.floats.size()) continue;
    feature.floats[box] = static_cast<float>(corners[side - kCorners.begin()]);
    feature.stored = {};
  }
  if (edit.dropped_boxes.empty()) return;
  drop_objects(edit.dropped_boxes, count, feature.bytes);
  drop_objects(edit.dropped_boxes, count, feature.floats);
  drop_objects(edit.dropped_boxes, count, feature.ints);
  feature.stored = {};
}

void put(Example& example, Feature feature) {
  std::erase_if(example.features, [&](const Feature& old) { return old.key == feature.key; });
  example.features.push_back(std::move(feature));
}

}  // namespace

bool reads_records(Trainer trainer) {
  return trainer == Trainer::kObjectDetectionApi || trainer == Trainer::kTao;
}

bool is_sample_key(std::string_view key) {
  // NaN is how the Object Detection API marks a keypoint that is not visible.
  return std::ranges::find(kCorners, key) != kCorners.end() || key == kWeight || key == kLabel ||
         key == kWidth || key == kHeight || key.starts_with("image/object/keypoint/");
}

std::optional<Image> SampleReader::image_in(const Example& example, const Sample& sample) {
  for (const auto key : {kEncodedImageKey, "image"sv, "image_raw"sv}) {
    const auto& values = list(example, key, &Feature::bytes);
    if (values.empty()) continue;
    has_encoded_images_ =
        has_encoded_images_ || reads_records(trainer_) || is_encoded(key, values.front(), sample);
    if (has_encoded_images_) return inspect_image(values.front(), is_deep_);
  }
  // This API reads an absent image as an empty one.
  if (trainer_ == Trainer::kObjectDetectionApi) return inspect_image("", false);
  return {};
}

std::optional<Sample> SampleReader::read(const Example& example) {
  Sample sample{.name = text_of(example, "image/filename"),
                .id = text_of(example, kSourceId),
                .is_normalised = true,
                .stated_width = int_of(example, kWidth),
                .stated_height = int_of(example, kHeight),
                .stated_format = text_of(example, kFormat)};
  sample.image = image_in(example, sample);
  note_lengths(example, trainer_, sample);
  if (!sample.image && sample.list_lengths.empty()) return {};
  read_boxes(example, trainer_, sample);
  note_bad_masks(example, is_deep_, sample);
  if (sample.list_lengths.empty()) read_image_class(example, sample);
  for (const auto key : {kEncodedImageKey, kSourceId, kHeight, kWidth}) {
    if (length_of(example, key) == 0) sample.absent_keys.emplace_back(key);
  }
  if (reads_records(trainer_)) {
    note_wrong_types(example, sample);
    const bool has_text = trainer_ != Trainer::kTao && length_of(example, kText) > 0;
    if (!sample.boxes.empty() && !has_text && length_of(example, kLabel) == 0) {
      sample.flaws.push_back({.message = fmt::format("a record has boxes, but no `{}`", kLabel)});
    }
  }
  if (trainer_ == Trainer::kTao && has_text_source_id(example)) {
    sample.flaws.push_back(
        {.message = fmt::format("`{}` is \"{}\", but TAO needs a number", kSourceId, sample.id)});
  }
  return sample;
}

bool apply_edit(const SampleEdit& edit, const Sample& sample, Example& example) {
  const bool loses_image_class = !edit.dropped_boxes.empty() && sample.list_lengths.empty();
  if (edit.drops_sample || loses_image_class) return false;
  for (Feature& feature : example.features) {
    if (feature.key.starts_with(kObject)) edit_objects(edit, sample.boxes.size(), feature);
  }
  if (edit.size) {
    put(example, {.key = kWidth, .type = Type::kInt64, .ints = {edit.size->first}});
    put(example, {.key = kHeight, .type = Type::kInt64, .ints = {edit.size->second}});
  }
  if (!edit.format.empty()) {
    put(example, {.key = kFormat, .type = Type::kBytes, .bytes = {edit.format}});
  }
  return true;
}

bool clear_text_source_id(Example& example) {
  if (!has_text_source_id(example)) return false;
  put(example, {.key = kSourceId, .type = Type::kBytes, .bytes = {""sv}});
  return true;
}

}  // namespace whynan::formats
