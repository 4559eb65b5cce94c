#include "rules/config/config_rules.h"

#include <fmt/format.h>

#include "rules/config/review.h"
#include "rules/wording.h"

namespace whynan::rules {

Place Review::place(const Setting& setting, std::string note) const {
  Place place = place_at(settings.source_of(setting), std::move(note));
  place.field = setting.key;
  return place;
}

Finding& Review::report(const Rule& rule, Role role, std::string message, std::string fix,
                        std::initializer_list<const Setting*> where) {
  Finding finding{
      .rule = &rule, .role = role, .message = std::move(message), .fixes = {{std::move(fix)}}};
  for (const Setting* setting : where) {
    if (setting) finding.where.push_back(place(*setting));
  }
  if (finding.where.empty()) finding.where.push_back({.file = settings.file()});
  return findings.emplace_back(std::move(finding));
}

std::string with_value(const Setting& setting) {
  return fmt::format("`{}` ({})", setting.key, setting.value);
}

double number_or(const Setting* setting, double fallback) {
  return setting ? setting->number.value_or(fallback) : fallback;
}

std::vector<Finding> check_config(const Settings& settings, const Setup& setup) {
  Review review{settings, setup};
  review_values(review);
  review_schedule(review);
  review_normalisation(review);
  review_classes(review);
  review_data_paths(review);
  return std::move(review.findings);
}

std::vector<Finding> check_classes(const Settings& settings, const Setup& setup) {
  Review review{settings, setup};
  review_classes(review);
  return std::move(review.findings);
}

}  // namespace whynan::rules
