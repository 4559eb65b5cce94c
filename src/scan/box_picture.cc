#include "scan/box_picture.h"

#include <fmt/core.h>

#include <algorithm>

#include "formats/example.h"
#include "formats/example_sample.h"
#include "formats/image.h"
#include "formats/tfrecord.h"
#include "io/read_error.h"

namespace whynan::scan {
namespace {

constexpr std::size_t kMostFrames = 1000;
constexpr std::size_t kMostImageBytes = std::size_t{16} << 20;  // For one page.

std::string embedded_image(const std::string& file, std::int64_t index) {
  Input input{.path = file};
  probe(input);
  formats::RecordReader records(input.open());
  while (const auto record = records.next()) {
    if (record->index < index) continue;
    const auto example = formats::parse_example(record->data);
    const formats::Feature* image = example ? example->find(formats::kEncodedImageKey) : nullptr;
    return image && !image->bytes.empty() ? std::string(image->bytes.front()) : "";
  }
  return "";
}

}  // namespace

std::optional<BoxPicture> picture_of(const Input& input, const Sample& sample,
                                     const std::optional<std::filesystem::path>& image_path,
                                     std::span<const rules::Defect> defects, const Rule* rule) {
  auto size = rules::size_of(sample);
  if (!size && sample.is_normalised) size = {1.0, 1.0};
  if (!size || sample.boxes.empty()) return std::nullopt;

  BoxPicture picture{.title = sample.name.empty() ? input.name : sample.name,
                     .width = size->first,
                     .height = size->second};
  if (image_path) {
    picture.file = *image_path;
  } else if (sample.image && sample.record) {
    picture.file = input.path;
    picture.record = sample.record;
  }
  std::vector<bool> is_guilty(sample.boxes.size());
  for (const rules::Defect& defect : defects) {
    if (defect.box && defect.rule == rule) is_guilty.at(*defect.box) = true;
  }
  for (std::size_t i = 0; i < sample.boxes.size(); ++i) {
    const Box& box = sample.boxes[i];
    if (!box.corners || (picture.frames.size() >= kMostFrames && !is_guilty[i])) continue;
    Corners corners = *box.corners;
    for (std::size_t side = 0; sample.is_normalised && side < corners.size(); ++side) {
      corners.at(side) *= side % 2 == 0 ? picture.width : picture.height;
    }
    const bool has_only_an_id = box.class_name.empty() && box.class_id;
    picture.frames.push_back(
        {corners,
         has_only_an_id ? fmt::format("class {}", box.class_id.value_or(0)) : box.class_name,
         is_guilty[i]});
  }
  return picture;
}

void load_images(ReportData& report) {
  std::size_t room = kMostImageBytes;
  for (Finding& finding : report.findings) {
    for (Picture& picture : finding.pictures) {
      auto* boxes = std::get_if<BoxPicture>(&picture);
      if (boxes == nullptr || boxes->file.empty()) continue;
      std::string image;
      try {
        image = boxes->record ? embedded_image(boxes->file, *boxes->record)
                              : io::read_up_to(*io::open_file(boxes->file), room + 1);
      } catch (const io::ReadError&) {
        continue;  // The boxes are drawn on a blank.
      }
      // This also keeps out SVG, which is markup.
      if (image.size() > room || formats::image_format_of(image) == ImageFormat::kUnknown) continue;
      room -= image.size();
      boxes->image = std::move(image);
    }
  }
}

}  // namespace whynan::scan
