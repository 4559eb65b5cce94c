#include <fmt/core.h>

#include "base/text.h"
#include "evidence/image.h"
#include "rules/catalog.h"
#include "rules/data/defect.h"

namespace whynan::rules {
namespace {

void check_format(const Sample& sample, const Image& image, std::vector<Defect>& defects) {
  const std::string_view format = name_of(image.format);
  const bool is_decodable = image.format != ImageFormat::kTiff &&
                            image.format != ImageFormat::kHeif &&
                            image.format != ImageFormat::kWebp;
  if (sample.layout == Layout::kRecords && !is_decodable) {
    defects.push_back(
        {.rule = &kUnsupportedImage,
         .message = fmt::format("an image is a {}, which TensorFlow cannot decode", format),
         .fix = "Convert it to JPEG or PNG, and write the record again.",
         .remedy = Remedy::kDropSample,
         .confidence =
             image.format == ImageFormat::kWebp ? Confidence::kLikely : Confidence::kProven});
    return;
  }
  std::string stated = lower_case(sample.stated_format);
  if (stated.starts_with('.')) stated.erase(0, 1);
  if (stated == "jpg") stated = "jpeg";
  if (stated == "tif") stated = "tiff";
  if (stated.empty() || stated == lower_case(format)) return;
  defects.push_back(
      {.rule = &kMislabelledImage,
       .is_cause = false,
       .message = fmt::format("an image is a {}, but is called '{}'", format, sample.stated_format),
       .fix = "State the true format, or convert the image.",
       .remedy = Remedy::kSetFormat});
}

void check_size(const Sample& sample, std::vector<Defect>& defects) {
  if (!sample.stated_width || !sample.stated_height) return;
  const std::pair stated(*sample.stated_width, *sample.stated_height);
  const bool is_known = sample.image && sample.image->width > 0;
  const bool is_empty = stated.first <= 0 || stated.second <= 0;
  Defect defect{
      .rule = &kWrongImageSize,
      // TensorFlow goes by the decoded image.
      .is_cause = sample.layout != Layout::kRecords,
      .message = fmt::format("an image is stated as {} x {}", stated.first, stated.second),
      .fix = "State the true size, and check that the boxes were drawn at that size.",
      .remedy = is_known ? Remedy::kSetSize : Remedy::kDropSample};
  if (!sample.image || !is_known) {
    if (is_empty && defect.is_cause) defects.push_back(std::move(defect));
    return;
  }
  const Image& image = *sample.image;
  const auto size = true_size(image, sample.layout);
  if (stated == size) return;
  defect.message += fmt::format(", but is {} x {}", size.first, size.second);
  if (image.is_turned() && stated == std::pair(size.second, size.first)) {
    defect.message +=
        fmt::format(" {} its EXIF orientation ({}) is applied",
                    sample.layout == Layout::kRecords ? "unless" : "once", image.orientation);
    defect.fix =
        "Turn the pixels or the boxes so that they agree, and remove the EXIF orientation.";
    defect.sort = "turned";
    // Only readers of COCO are known to apply it.
    defect.is_cause = sample.layout == Layout::kCoco;
    defect.remedy = defect.is_cause ? Remedy::kDropSample : Remedy::kNone;
  }
  defects.push_back(std::move(defect));
}

}  // namespace

std::pair<std::int64_t, std::int64_t> true_size(const Image& image, Layout layout) {
  const bool is_turned = image.is_turned() && layout != Layout::kRecords;
  return is_turned ? std::pair(image.height, image.width) : std::pair(image.width, image.height);
}

std::optional<std::pair<double, double>> size_of(const Sample& sample) {
  std::pair size(sample.stated_width.value_or(0), sample.stated_height.value_or(0));
  if (std::min(size.first, size.second) <= 0 && sample.image) {
    size = true_size(*sample.image, sample.layout);
  }
  if (std::min(size.first, size.second) <= 0) return {};
  return std::pair(static_cast<double>(size.first), static_cast<double>(size.second));
}

void check_image(const Sample& sample, const Expectations& /*expected*/,
                 std::vector<Defect>& defects) {
  if (!sample.image && !sample.image_paths.empty()) {
    defects.push_back({.rule = &kMissingImage,
                       // Ultralytics starts from the images, and never meets a stray label file.
                       .is_cause = sample.layout != Layout::kYolo,
                       .message = fmt::format("the image '{}' is not there", sample.name),
                       .fix = "Restore or rename the image, or remove its annotation.",
                       .remedy = Remedy::kDropSample});
  }
  if (sample.image) {
    const Image& image = *sample.image;
    // Beside annotations it may be DICOM, say, which the user's own code reads.
    const bool is_foreign = image.format == ImageFormat::kUnknown;
    if (is_foreign && image.damage.empty() && sample.layout != Layout::kRecords) return;
    if (!image.damage.empty() || image.is_truncated || is_foreign) {
      const std::string why = !image.damage.empty() ? image.damage
                              : image.is_truncated  ? "it is cut short"
                                                    : "it is in no known format";
      defects.push_back({.rule = &kCorruptImage,
                         .message = "an image cannot be decoded: " + why,
                         .fix = "Fetch the image again, or leave the sample out.",
                         .remedy = Remedy::kDropSample});
      return;
    }
    check_format(sample, image, defects);
  }
  check_size(sample, defects);
}

const Rule kWrongImageSize{
    .id = "label/wrong-image-size",
    .summary = "an image is not of the size that its annotation states",
    .lies_in = LiesIn::kLabels,
    .can_give_nan = true,
    .explanation = R"(
The image was resized after it was labelled, or carries an EXIF orientation that
one tool applied and another did not. Detectron2 refuses it. A converter that
divides by the stated size writes boxes that miss their objects, or infinite
ones if that size is 0.

To confirm it, open the image with and without the EXIF turn, and draw its
boxes.

--fix writes the true size if the boxes fit it. If they were drawn on the other
size, they need scaling or turning too.
)",
};

const Rule kMissingImage{
    .id = "file/missing-image",
    .summary = "an annotation's image is not there",
    .lies_in = LiesIn::kFile,
    .explanation = R"(
The loader stops when it reaches the sample, which may be hours into the run.
On Linux, names that differ in case are different files. whynan reports this
only when it finds other images of the same dataset.

To confirm it, list the folder of the images.

Restore or rename the image. --fix drops the sample.
)",
};

const Rule kCorruptImage{
    .id = "file/corrupt-image",
    .summary = "an image cannot be decoded",
    .lies_in = LiesIn::kFile,
    .explanation = R"(
An interrupted download leaves an image that is empty, cut short, or an error
page under an image's name. Headers and end markers are always checked; damage
between them shows only with --deep.

To confirm it, open the image with PIL and call load().

Fetch it again. --fix drops the sample.
)",
};

const Rule kUnsupportedImage{
    .id = "file/unsupported-image",
    .summary = "a record holds an image that TensorFlow cannot decode",
    .lies_in = LiesIn::kFile,
    .explanation = R"(
TensorFlow decodes JPEG, PNG, GIF and BMP, whatever the name says. A TIFF or an
HEIC photo that was renamed to .jpg opens in every viewer, and stops the input
pipeline. Only recent releases decode WebP.

To confirm it, run `file` on the original image.

Convert the image and write the record again. --fix drops the record.
)",
};

const Rule kMislabelledImage{
    .id = "file/mislabelled-image",
    .summary = "an image is not in the format that is stated for it",
    .lies_in = LiesIn::kFile,
    .explanation = R"(
Most decoders go by the content, so a PNG that is called a JPEG does no harm.
Tools that trust the name refuse it.

To confirm it, run `file` on the image.

Correct the name or the stated format, or convert the image.
)",
};

}  // namespace whynan::rules
