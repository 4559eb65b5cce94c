#include "rules/data/defect.h"

#include <algorithm>

#include "rules/wording.h"

namespace whynan::rules {

std::vector<Defect> defects_of(const Sample& sample, const Expectations& expected) {
  std::vector<Defect> defects;
  for (const auto check :
       {check_structure, check_image, check_boxes, check_classes, check_instances}) {
    check(sample, expected, defects);
  }
  return defects;
}

Finding finding_for(const std::string& file, const Sample& sample, const Defect& defect) {
  Finding finding{.rule = defect.rule,
                  .role = defect.is_cause && !defect.is_dropped ? Role::kCause : Role::kWarning,
                  .confidence = defect.confidence,
                  .message = defect.message,
                  .where = {place_of(file, sample, defect)},
                  .fixes = {{defect.fix}}};
  if (const auto& setting = defect.setting) {
    const char* note = setting->source.line > 0 ? "set here" : "it is not set in this file";
    finding.where.push_back(place_at(setting->source, note));
  }
  if (!defect.meant.empty()) finding.facts.emplace_back("meant", defect.meant);
  if (!sample.id.empty() && !sample.name.empty()) finding.facts.emplace_back("image_id", sample.id);
  if (defect.box && *defect.box < sample.boxes.size()) {
    const Box& box = sample.boxes[*defect.box];
    finding.facts.emplace_back("box", static_cast<std::int64_t>(*defect.box));
    if (box.id) finding.facts.emplace_back("annotation_id", *box.id);
  }
  return finding;
}

Place place_of(const std::string& file, const Sample& sample, const Defect& defect) {
  Place place{.file = file, .line = sample.line, .record = sample.record};
  if (!sample.name.empty() || !sample.id.empty()) {
    place.sample = sample.name.empty() ? sample.id : sample.name;
  }
  std::string text;
  if (defect.box && *defect.box < sample.boxes.size()) {
    const Box& box = sample.boxes[*defect.box];
    if (box.line) place.line = box.line;
    text = box.text;
  }
  if (defect.flaw && defect.flaw->line) {
    place.line = defect.flaw->line;
    text = defect.flaw->text;
  }
  if (!text.empty()) place.excerpt = Excerpt{text};
  place.note = defect.message;
  place.instances = defect.instances;
  return place;
}

Role role_of_dropped(const Finding& finding, const std::set<std::string>& classes_in_training) {
  const auto meant =
      std::ranges::find(finding.facts, "meant", &std::pair<std::string, Fact>::first);
  // A whole class is lost if the name that a misspelt one stands for is never spelt rightly.
  const bool is_whole_class = meant != finding.facts.end() &&
                              !classes_in_training.contains(std::get<std::string>(meant->second));
  return finding.count > kMostStrays || is_whole_class ? Role::kCause : finding.role;
}

}  // namespace whynan::rules
