#include "scan/record_survey.h"

namespace whynan::scan {

formats::RecordReader records_of(const Input& input) {
  return formats::RecordReader(input.open(), input.compression != io::Compression::kNone);
}

Place place_of(const Input& input, const formats::Record& record, std::string_view key) {
  return {.file = input.name, .record = record.index, .field = std::string(key)};
}

void RecordSurvey::add(const formats::Record& record,
                       const std::optional<formats::Example>& example) {
  ++(example ? examples : others);
  if (!example) return;
  for_each_numeric(*example, [&](const formats::Feature& feature) {
    auto found = profiles.find(feature.key);
    if (found == profiles.end()) {
      has_more_keys = profiles.size() >= kMostKeys;
      if (has_more_keys) return;
      found = profiles.try_emplace(std::string(feature.key)).first;
    }
    found->second.add(record.index, feature.floats);
    found->second.add(record.index, feature.ints);
  });
}

}  // namespace whynan::scan
