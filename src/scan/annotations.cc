#include "formats/annotations/box_list.h"
#include "formats/annotations/coco.h"
#include "formats/annotations/voc.h"
#include "formats/annotations/yolo.h"
#include "scan/reader.h"

namespace whynan::scan {
namespace {

namespace annotations = formats::annotations;
using annotations::File;
using annotations::Mending;
using annotations::Visit;

File file_of(const Input& input) {
  return {.path = input.path, .open = [&input] { return input.open_text(); }};
}

bool is_text(const Input& input) { return input.encoding || input.head.empty(); }

Visit checking(const Input& input, Results& results) {
  return [&](Sample& sample) { check_sample(input, sample, results); };
}

Mending mending(const Input& input, const Repairing& repairing) {
  return {.plan = repairing.plan,
          .log = [&](std::optional<std::int64_t> line, const std::string& change) {
            repairing.log({.place = {.file = input.name, .line = line}, .text = change});
          }};
}

// For the formats whose samples are counted as images.
Reader reader_of(std::string format, bool (*recognises)(const Input&),
                 std::int64_t (*read)(const File&, const Visit&),
                 void (*repair)(const File&, const Mending&, io::Sink&)) {
  return {
      .format = std::move(format),
      .items = "images",
      .recognises = [=](const Input& input) { return is_text(input) && recognises(input); },
      .scan =
          [=](const Input& input, Results& results) {
            results.items += read(file_of(input), checking(input, results));
          },
      .repair = [=](const Input& input, const Repairing& repairing,
                    io::Sink& sink) { repair(file_of(input), mending(input, repairing), sink); }};
}

bool is_coco(const Input& input) { return annotations::is_coco(input.text, file_of(input)); }
bool is_voc(const Input& input) { return annotations::is_voc(input.text, file_of(input)); }
bool is_box_list(const Input& input) { return annotations::is_box_list(input.text); }

bool is_yolo(const Input& input) {
  return annotations::is_yolo(input.text, file_of(input), input.purpose == Purpose::kYoloLabels);
}

void scan_box_list(const Input& input, Results& results) {
  results.items += annotations::read_box_list(input.text, file_of(input), checking(input, results));
}

void repair_box_list(const Input& input, const Repairing& repairing, io::Sink& sink) {
  annotations::repair_box_list(input.text, file_of(input), mending(input, repairing), sink);
}

}  // namespace

std::vector<Reader> annotation_readers() {
  return {reader_of("COCO", is_coco, annotations::read_coco, annotations::repair_coco),
          reader_of("Pascal VOC", is_voc, annotations::read_voc, annotations::repair_voc),
          reader_of("YOLO labels", is_yolo, annotations::read_yolo, annotations::repair_yolo),
          {.format = "box list",
           .items = "rows",
           .recognises = is_box_list,
           .scan = scan_box_list,
           .repair = repair_box_list}};
}

}  // namespace whynan::scan
