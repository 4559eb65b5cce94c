#include "repair/plan.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "formats/image.h"
#include "rules/defect.h"
#include "rules/wording.h"
#include "scan/results.h"

namespace whynan::repair {
namespace {

using rules::Defect;
using rules::Remedy;

std::vector<Defect> defects_to_mend(const scan::Input& input, const Sample& sample,
                                    bool has_images) {
  std::vector<Defect> defects = rules::defects_of(sample, *input.expected);
  std::erase_if(defects, [&](const Defect& defect) {
    const bool is_excused = !has_images && defect.rule->id == scan::kMissingImageRule;
    return defect.remedy == Remedy::kNone || is_excused;
  });
  return defects;
}

}  // namespace

SampleEdit plan_edit(const scan::Input& input, Sample& sample, bool has_images,
                     const ChangeLog& log) {
  scan::load_image(input, sample);
  SampleEdit edit;
  const auto note = [&](const Defect& defect, const std::string& action) {
    log({scan::place_of(input, sample, defect), fmt::format("{}: {}", action, defect.message)});
  };

  std::vector<Defect> defects = defects_to_mend(input, sample, has_images);
  const auto fatal = std::ranges::find(defects, Remedy::kDropSample, &Defect::remedy);
  if (fatal != defects.end()) {
    note(*fatal, "dropped the sample");
    return {.drops_sample = true};
  }
  const auto resize = std::ranges::find(defects, Remedy::kSetSize, &Defect::remedy);
  if (resize != defects.end() && sample.image) {
    note(*resize, "stated the true size");
    edit.size = rules::true_size(*sample.image, sample.layout);
    // The boxes have to fit the true size.
    std::tie(sample.stated_width, sample.stated_height) = *edit.size;
    defects = defects_to_mend(input, sample, has_images);
  }

  std::map<std::size_t, const Defect*> drops;
  for (const Defect& defect : defects) {
    if (defect.remedy == Remedy::kDropBox && defect.box) drops.emplace(*defect.box, &defect);
  }
  for (const auto& [box, defect] : drops) {
    note(*defect, "dropped the box");
    edit.dropped_boxes.push_back(box);
  }
  std::map<std::size_t, Corners> moves;
  for (const Defect& defect : defects) {
    if (defect.remedy == Remedy::kSetFormat && sample.image) {
      edit.format = io::lower_case(formats::name_of(sample.image->format));
      note(defect, "stated the true format");
    } else if (defect.remedy == Remedy::kMoveBox && defect.box && !drops.contains(*defect.box)) {
      const Corners& to = moves[*defect.box] = defect.corners;
      note(defect, fmt::format("made it x {} to {}, y {} to {}", rules::number(to[0]),
                               rules::number(to[2]), rules::number(to[1]), rules::number(to[3])));
    }
  }
  edit.moved_boxes.assign(moves.begin(), moves.end());
  return edit;
}

}  // namespace whynan::repair
